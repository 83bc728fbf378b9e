"""Counts of the rows that were kept, dropped or truncated while reading."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Tally:
    kept: int = 0
    layouts: list[str] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    """The number of dropped rows or pairs for each reason."""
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
        return f"{self.prompt_cut:,} of them had a prompt cut, and {self.response_cut:,} had a response cut"

    def note_layout(self, layout: str) -> None:
        if layout not in self.layouts:
            self.layouts.append(layout)

    def __str__(self) -> str:
        added = f" and added {self.augmented:,}" if self.augmented else ""
        return f"{self.reading}; kept {self.kept:,} pairs{added}; {self.cuts}"
