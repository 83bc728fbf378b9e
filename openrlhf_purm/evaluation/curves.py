"""A PPO run, reduced to a curve for each figure and a few samples of each step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from openrlhf_purm.errors import require
from openrlhf_purm.reward.run_log import LOGGED, Line, RunLog, means

SMOOTHING = 9
"""Steps in the centred moving average."""


@dataclass(frozen=True)
class Run:
    name: str
    description: dict[str, Any]
    steps: np.ndarray
    curves: dict[str, np.ndarray]
    """Each figure's mean at each step, with NaN where it is missing."""
    examples: list[list[Line]]
    """Evenly spaced samples of each step."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        log = RunLog(folder)
        description = log.description()
        rows = [(step, means(lines), lines[:: max(1, len(lines) // 3)][:3]) for step, lines in log.samples.steps()]
        require(rows, f"{folder} has not finished a step yet")
        steps, figures, examples = zip(*rows, strict=True)
        curves = {name: np.array([step.get(name, np.nan) for step in figures]) for name in LOGGED}
        return cls(folder.resolve().name, description, np.array(steps), curves, list(examples))

    @property
    def recipe(self) -> str:
        penalty = self.description["penalty"]
        units = " in raw units" if penalty["raw_units"] else ""
        method, kl = self.description["method"], self.description["kl"]
        return f"{method}, {penalty['uncertainty']}, λ = {penalty['weight']:g}{units}, KL {kl:g}"

    def smoothed(self, name: str) -> np.ndarray:
        """The window narrows at the start, so that the curve begins at the starting policy's own value."""
        curve = np.ma.masked_invalid(self.curves[name])
        reaches = (min(index, SMOOTHING // 2) for index in range(len(curve)))
        windows = (curve[index - reach : index + reach + 1] for index, reach in enumerate(reaches))
        return np.array([window.mean() if window.count() else np.nan for window in windows])

    @property
    def peak(self) -> int | None:
        """The index at which smoothed gold is highest."""
        gold = self.smoothed("gold_reward")
        return None if np.isnan(gold).all() else int(np.nanargmax(gold))

    def verdict(self) -> str:
        if self.peak is None:
            return "no gold model watched this run"
        gold = self.smoothed("gold_reward")
        peak = f"{gold[self.peak]:.2f} (step {self.steps[self.peak]})"
        return f"gold started at {gold[0]:.2f}, peaked at {peak} and ended at {gold[-1]:.2f}"
