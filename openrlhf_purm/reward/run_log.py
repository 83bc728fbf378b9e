"""A run's log files: its settings, every training and evaluation sample, and each step's metrics."""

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
    """A JSON Lines file that is appended to after each step, and can be read while it is being written."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, lines: Sequence[Line]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("".join(json.dumps(line, ensure_ascii=False, allow_nan=False) + "\n" for line in lines))
            file.flush()
            os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Deletes the lines after `step`, because a resumed run repeats those steps."""
        if self.path.exists():
            kept = takewhile(lambda found: found[1]["step"] <= step, self._lines()) if step else ()
            os.truncate(self.path, sum(size for size, _ in kept))

    def drop_half_line(self) -> None:
        """Deletes an incomplete last line left by a killed process, which would corrupt the next line appended."""
        if self.path.exists():
            os.truncate(self.path, sum(size for size, _ in self._lines()))

    def __iter__(self) -> Iterator[Line]:
        return (line for _, line in self._lines())

    def steps(self) -> Iterator[tuple[int, list[Line]]]:
        """Yields each step's number with its lines."""
        return ((step, list(group)) for step, group in groupby(self, key=lambda line: line["step"]))

    def _lines(self) -> Iterator[tuple[int, Line]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):  # The run is still writing this line, or was killed while writing it.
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
    """Converts a run.json of format 1, which listed all penalties' options and treated excess and `none` as
    uncertainties."""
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
    """Returns the mean of each named metric, over the lines that have it."""
    values = {name: [line[name] for line in lines if line.get(name) is not None] for name in names}
    return {name: fmean(found) for name, found in values.items() if found}
