"""A run's record: what its reward was, each sample that it trained on or was evaluated on, and each step's figures."""

import json
import os
from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from openrlhf_purm.disk import read_json, write_text
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.folders import LABELS_FILE, RUN_FILE

FORMAT_VERSION = 2
LOGGED = ("reward", "proxy_reward", "uncertainty", "penalty", "gold_reward")

Line = dict[str, Any]


class Journal:
    """A JSON Lines file that grows a step at a time, and can be read while it does."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, lines: Sequence[Line]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(line, ensure_ascii=False, allow_nan=False) + "\n" for line in lines))
            file.flush()
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drops what came after `step`, which a resumed run is about to do again."""
        if self.path.exists():
            kept = takewhile(lambda found: found[1]["step"] <= step, self._lines()) if step else ()
            os.truncate(self.path, sum(size for size, _ in kept))

    def drop_half_line(self) -> None:
        """A kill may have left one, and the next line would be joined to it."""
        if self.path.exists():
            os.truncate(self.path, sum(size for size, _ in self._lines()))

    def __iter__(self) -> Iterator[Line]:
        return (line for _, line in self._lines())

    def steps(self) -> Iterator[tuple[int, list[Line]]]:
        """Each step with its lines."""
        return ((step, list(group)) for step, group in groupby(self, key=lambda line: line["step"]))

    def _lines(self) -> Iterator[tuple[int, Line]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):  # The run is writing it, or was killed while it did.
                    return
                try:
                    yield len(text), json.loads(text)
                except ValueError:
                    raise UserError(f"{self.path}, line {number}: broken JSON") from None


class RunLog:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.run = self.folder / RUN_FILE
        self.samples = Journal(self.folder / "samples.jsonl")
        self.evaluations = Journal(self.folder / "evaluations.jsonl")
        self.figures = Journal(self.folder / "steps.jsonl")
        self.labels = Journal(self.folder / LABELS_FILE)

    def describe(self, **settings: Any) -> None:
        write_text(self.run, json.dumps({"format_version": FORMAT_VERSION, **settings}, indent=2) + "\n")

    def description(self) -> dict[str, Any]:
        require(self.run.exists(), f"{self.folder} is not a run of `purm ppo`: it has no {self.run.name}")
        description = read_json(self.run)
        require(description["format_version"] <= FORMAT_VERSION, f"upgrade openrlhf-purm to open {self.folder}")
        return _from_format_1(description) if description["format_version"] == 1 else description

    def rewind(self, step: int) -> None:
        for journal in (self.samples, self.evaluations, self.figures):
            journal.rewind(step)


def _from_format_1(description: dict[str, Any]) -> dict[str, Any]:
    """It listed the options of every penalty, and it counted excess and `none` among the uncertainties."""
    old = description["penalty"]
    own = {"excess": ["trusted"], "overlap": ["window"], "drift": ["drift_rate", "drift_origin"]}
    penalty = {
        **{name: old[name] for name in ("uncertainty", "weight", "raw_units")},
        **{"shaping": None, "shaping_weight": None, "reference": None},
        "options": {name: old[name] for name in own.get(old["uncertainty"], [])},
    }
    if old["uncertainty"] == "excess":
        penalty |= {"shaping": "excess", "shaping_weight": old["weight"]}
    if old["uncertainty"] in ("excess", "none"):
        penalty |= {"uncertainty": "posterior", "weight": 0.0}
    return description | {"penalty": penalty}


def means(lines: Sequence[Line], names: Sequence[str] = LOGGED) -> dict[str, float]:
    """The mean of each figure that any of the lines has."""
    values = {name: [line[name] for line in lines if line.get(name) is not None] for name in names}
    return {name: fmean(found) for name, found in values.items() if found}
