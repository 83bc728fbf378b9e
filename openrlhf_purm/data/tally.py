"""What became of the rows that were read."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    kept: int = 0
    layouts: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""
    augmented: int = 0
    prompt_cut: int = 0
    response_cut: int = 0

    @property
    def reading(self) -> str:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items()) or "nothing"
        return f"read {' and '.join(self.layouts)}; dropped {dropped}"

    def __str__(self) -> str:
        added = f" and added {self.augmented:,}" if self.augmented else ""
        cut = f"cut the prompt of {self.prompt_cut:,} and a response of {self.response_cut:,}"
        return f"{self.reading}; kept {self.kept:,} pairs{added}; {cut}"
