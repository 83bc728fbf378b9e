"""Which columns hold a pair."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    prompt_key: str | None = None
    """The prompt's column. By default it is found by name, or the prompt is taken from inside the two sides."""
    chosen_key: str = "chosen"
    """The better side's column: text, a transcript, or messages."""
    rejected_key: str = "rejected"
    """The worse side's column."""
