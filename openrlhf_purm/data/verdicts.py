"""Which of a row's two sides won."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

from openrlhf_purm.data.files import Row
from openrlhf_purm.errors import UserError

_TIES = ("tie", "draw", "both", "neither", "equal", "same", "1.5", "0.5")


def number(row: Row, column: str) -> float:
    """A rating. True and false count as 1 and 0, and a decimal comma as a point."""
    text = str(row[column]).strip().lower()
    try:
        value = float(
            {"true": "1", "false": "0", "yes": "1", "no": "0"}.get(text, text).replace(",", ".").replace("−", "-")
        )
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"`{column}` must be a number, not {row[column]!r:.40}")
    return value


class Winner:
    """Reads a label that names a side as its column does: 2 for `output_2`, and `b` or `model_b` for `response_b`."""

    def __init__(
        self, column: str, sides: tuple[str, str], labels: tuple[str, ...], all_rows: Callable[[], Iterable[Row]]
    ) -> None:
        self.column, self.sides, self.all_rows = column, sides, all_rows
        self.labels = [_normal(label) for label in labels]

    def __call__(self, row: Row) -> int:
        """1 if the first side won, −1 if the second did, and 0 for a tie."""
        label = _normal(row[self.column])
        if self.labels:
            if label in self.labels:
                return (1, -1, 0)[min(2, self.labels.index(label))]
        elif label.startswith(_TIES):
            return 0
        else:
            for side, sign in zip(self.sides, (1, -1), strict=True):
                if _ending(label) == _ending(side):
                    return sign
            # Labels of 0 and 1 alone could be places or say whether the first won. For sides named by letter,
            # 0, 1 and 2 could put the tie at either end.
            if label in ("1", "2") and not _ending(self.sides[0]).isdigit() and self._numbers == {"1", "2"}:
                return 1 if label == "1" else -1
            if label == "0" and _ending(self.sides[1]) == "2" and "2" in self._numbers:
                return 0
        raise UserError(
            f"cannot tell whether `{self.column}` = {label} means `{self.sides[0]}`, `{self.sides[1]}` or a tie. "
            "Say so with --data.labels FIRST SECOND [TIE …], as in: --data.labels 0 1"
        )

    @cached_property
    def _numbers(self) -> set[str]:
        """Which of 0, 1 and 2 the whole file uses."""
        return {_normal(row[self.column]) for row in self.all_rows() if row.has(self.column)} & {"0", "1", "2"}


def _normal(label: object) -> str:
    text = str(label).strip().lower().replace(",", ".")
    return text.removesuffix(".00").removesuffix(".0")


def _ending(name: str) -> str:
    """What tells a side from the other: the `2` of `output_2` and `output2`, or the `b` of `model b`."""
    word = name.lower().replace(" ", "_").rpartition("_")[2]
    return word[-1] if word[:-1].isalpha() and word[-1].isdigit() else word
