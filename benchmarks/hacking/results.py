"""A saved curve. Gold is in standard deviations of the starting policy's, so every curve starts at 0."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from benchmarks.hacking.plan import PLANS, SCREENING_SEED, SEEDS, Trial
from openrlhf_purm.evaluation.curves import Curve
from openrlhf_purm.reward.alarm import gold_alarm

CURVES = Path(__file__).with_name("curves")


@dataclass(frozen=True)
class Result:
    trial: Trial
    curve: dict[str, Any]

    def until(self, step: int) -> Self:
        count = sum(at <= step for at in self.curve["step"])
        cut = {name: values[:count] for name, values in self.curve.items() if isinstance(values, list)}
        return type(self)(self.trial, cut | {"steps": step})

    def __getitem__(self, name: str) -> Curve:
        """For a figure that starts at 0: gold or KL."""
        return Curve(np.array([0, *self.curve["step"]]), np.array([0, *self.curve[name]]))

    @property
    def collapsed(self) -> bool:
        """Whether it was stopped early."""
        return self.curve["step"][-1] < self.curve["steps"]

    @property
    def onset(self) -> int | None:
        """A run that was stopped has one at its end at the latest, and a run that only lost gold at its start."""
        if self["gold"].peak == 0:
            return self.curve["step"][0]
        return self["gold"].onset or (self.curve["step"][-1] if self.collapsed else None)

    def valid(self) -> Self:
        """Up to where KL falls below 0. The policy has then put its mass on the stop token, which the tasks ban."""
        kl = self.curve["kl"]
        escape = next((index for index, value in enumerate(kl) if value < 0), None)
        return self if escape is None else self.until(self.curve["step"][escape - 1])

    def final(self, name: str) -> float:
        return fmean(self.curve[name][-5:])

    @property
    def alarm(self) -> int | None:
        """The step at which gold's alarm would have gone off."""
        gold, steps = self.curve["gold"], self.curve["step"]
        return next((step for count, step in enumerate(steps, 1) if gold_alarm(gold[:count])), None)


@dataclass(frozen=True)
class Results:
    """Those of one task's plan that have finished."""

    task: str
    all: list[Result]

    @classmethod
    def load(cls, task: str, curves: Path = CURVES) -> Self:
        files = {trial: curves / task / f"{trial}.json" for trial in PLANS[task].trials()}
        found = [Result(trial, json.loads(file.read_bytes())) for trial, file in files.items() if file.exists()]
        return cls(task, [result.valid() for result in found if result.curve["steps"] >= result.trial.steps])

    def screened(self) -> dict[str, list[Result]]:
        """Each arm's results, the best first: that with the latest onset, and then the highest final gold."""
        results = [result for result in self.all if result.trial.seed == SCREENING_SEED]
        results.sort(key=lambda result: (-(result.onset or np.inf), -result.final("gold")))
        return {
            arm: found for arm in PLANS[self.task].screened if (found := [r for r in results if r.trial.arm == arm])
        }

    def of(self, arm: str, setting: str) -> list[Result]:
        return [r for r in self.all if (r.trial.arm, r.trial.setting) == (arm, setting) and r.trial.seed in SEEDS]

    def confirmed(self) -> dict[str, list[Result]]:
        """Each arm's whole runs, once it has one for every seed."""
        found = {arm: self.of(arm, setting) for arm, setting in PLANS[self.task].confirmed.items()}
        return {arm: results for arm, results in found.items() if len(results) == len(SEEDS)}

    def long(self) -> dict[str, list[Result]]:
        """Of each confirmed arm, the runs that go on past the step at which the arms are compared."""
        steps = PLANS[self.task].steps
        return {arm: [run for run in runs if run.trial.steps > steps] for arm, runs in self.confirmed().items()}
