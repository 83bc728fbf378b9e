"""Which of a row's two sides won, and by how much."""

import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from openrlhf_purm.data.files import Row
from openrlhf_purm.errors import UserError, require

SIGNED_COLUMNS = ("overall_preference", "preference_strength")
"""HelpSteer's columns, where −3 strongly prefers the first response and 3 the second. Other data sets use the opposite
sign."""

_TIE = re.compile(r"(tie|tied|draw|both|bothbad|neither|equal|same)(\W.*|_.*)?")
_SIDE = re.compile(
    r"(?:model|response|output|answer|completion|conversation|conv|assistant|option|side)?[ _]?\(?(\w)\)?"
)
_COMPARISON = re.compile(r"(\w) ?(>+|<+|=) ?(\w)")
_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


def number(value: Any, column: str) -> float:
    """Parses a rating. True and false count as 1 and 0, and a decimal comma as a decimal point."""
    text = str(value).strip().lower().replace("−", "-")
    require(
        not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text),
        f"`{column}` is {value}, and its comma could mark thousands or decimals. Save the file with plain numbers",
    )
    found = _as_number(_WORDS.get(text, text))
    if found is None:
        raise UserError(f"`{column}` must be a number, not {value!r:.40}")
    return found


def rating(row: Row, column: str) -> float:
    """Returns a rating for which higher is better. A rank is therefore negated."""
    return number(row[column], column) * (-1 if re.search(r"(^|_)rank(ing)?($|_)", column.lower()) else 1)


class Winner:
    """Parses a label that names the winner by its column: 2 for `output_2`, or `b` or `model_b` for `response_b`."""

    def __init__(
        self, column: str, sides: tuple[str, str], labels: tuple[str, ...], all_rows: Callable[[], Iterable[Row]]
    ) -> None:
        self.column, self.sides, self.all_rows = column, sides, all_rows
        self.labels = [_normal(label) for label in labels]
        self.ends = [re.sub(r".*[ _]|^\D+(?=\d$)", "", side.lower()) for side in sides]
        """The suffix that identifies each side: the `2` of `output_2` and `output2`, or the `b` of `model b`."""

    @property
    def gives_margin(self) -> bool:
        return self.column in SIGNED_COLUMNS and not self.labels

    def __call__(self, row: Row) -> float:
        """Positive if the first side won, negative if the second did, and 0 for a tie."""
        label = _normal(row[self.column])
        lead: float | None
        if self.labels:
            lead = (1, -1, 0)[min(2, self.labels.index(label))] if label in self.labels else None
        elif (value := _as_number(label)) is not None:
            lead = self._by_number(value)
        else:
            lead = self._by_name(label)
        if lead is None:
            found = f" Its values include {', '.join(f'{n:g}' for n in sorted(self._numbers)[:7])}." * bool(
                self._numbers
            )
            raise UserError(
                f"cannot tell whether `{self.column}` = {label} means `{self.sides[0]}`, `{self.sides[1]}` or a tie."
                f"{found} Say so with --data.labels FIRST SECOND [TIE …], as in: --data.labels 0 1"
            )
        return lead

    def _by_name(self, label: str) -> float | None:
        if _TIE.fullmatch(label):
            return 0
        if (match := _COMPARISON.fullmatch(label)) and {match[1], match[3]} == {*self.ends}:
            return {">": 1, "<": -1, "=": 0}[match[2][0]] * (1 if match[1] == self.ends[0] else -1)
        short = (match := _SIDE.fullmatch(label)) and match[1]
        for side, end, lead in zip(self.sides, self.ends, (1, -1), strict=True):
            if label.replace(" ", "_") == side.lower().replace(" ", "_") or end in (label, short):
                return lead
        return None

    def _by_number(self, value: float) -> float | None:
        """Interprets a numeric label using all the labels in the file. Returns None if it is ambiguous.

        For example, 1 means the first side if the labels are 1 and 2, but may mean the second if they are 0, 1 and 2.
        """
        if self.gives_margin:
            return -value if abs(value) <= 3 else None
        numbers = self._numbers
        if all(end.isdigit() for end in self.ends):
            first, second = map(int, self.ends)
        elif min(numbers) < 1.5 < max(numbers):
            first, second = 1, 2
        else:
            return None
        middle = (first + second) / 2
        # AlpacaEval's soft labels lie between 1 and 2. A label between 0 and 1 could be either side's probability.
        soft = (first, second) == (1, 2) and all(1 <= number <= 2 for number in numbers)
        return (middle - value) * (second - first) if soft or numbers <= {first, middle, second} else None

    @cached_property
    def _numbers(self) -> set[float]:
        """The numbers that the whole file uses as labels."""
        labels = {_normal(row[self.column]) for row in self.all_rows() if row.has(self.column)}
        return {value for value in map(_as_number, labels) if value is not None}


def _as_number(text: str) -> float | None:
    try:
        value = float(text.replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def _normal(label: object) -> str:
    text = str(label).strip().lower()
    return text if (value := _as_number(text)) is None else f"{value:.12g}"
