"""What became of the rows that were read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    kept: int = 0
    layouts: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""
    unread: Counter[str] = field(default_factory=Counter)
    """For each column, the rows in which it held text that was not read."""
    augmented: int = 0
    prompt_cut: int = 0
    response_cut: int = 0

    @property
    def reading(self) -> str:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items()) or "nothing"
        unread = ", ".join(f"`{column}` ({count:,} rows)" for column, count in self.unread.items())
        return f"read {' and '.join(self.layouts)}; dropped {dropped}" + (unread and f"; did not read {unread}")

    @property
    def cuts(self) -> str:
        return f"cut the prompt of {self.prompt_cut:,} and a response of {self.response_cut:,}"

    def note_layout(self, layout: str) -> None:
        if layout not in self.layouts:
            self.layouts.append(layout)

    def __str__(self) -> str:
        added = f" and added {self.augmented:,}" if self.augmented else ""
        return f"{self.reading}; kept {self.kept:,} pairs{added}; {self.cuts}"
