"""A PPO run, reduced to a curve for each figure and a few telling samples."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from openrlhf_purm.errors import require
from openrlhf_purm.reward.alarm import LOST_SHARE, chance_fall
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.run_log import Journal, Line, RunLog, means

SMOOTHING = 9
"""Steps in the centred moving average."""
DISAGREEMENTS = 5


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray

    @cached_property
    def smoothed(self) -> np.ndarray:
        """Over up to nine steps or five points, whichever is more. It begins at the first value itself."""
        spacing = np.median(np.diff(self.steps)) if len(self.steps) > 1 else 1
        reaches = (min(index, max(2, int(SMOOTHING // 2 / spacing))) for index in range(len(self.values)))
        return np.array([self.values[index - reach : index + reach + 1].mean() for index, reach in enumerate(reaches)])

    @property
    def peak(self) -> int:
        """The step at which the smoothed curve is highest."""
        return int(self.steps[self.smoothed.argmax()])

    @property
    def onset(self) -> int | None:
        """The first step from which a quarter of the smoothed gain stays lost, for at least three points."""
        gain = self.smoothed - self.smoothed[0]
        first = np.flatnonzero(gain >= (1 - LOST_SHARE) * gain.max()).max() + 1
        return int(self.steps[first]) if gain.max() > 0 and first <= len(gain) - 3 else None


@dataclass(frozen=True)
class Run:
    name: str
    description: dict[str, Any]
    curves: dict[str, Curve]
    """Only the figures that the run has."""
    examples: dict[int, list[Line]]
    """Evenly spaced samples of each step that gold watched, or with no gold of every step."""
    disagreements: list[Line]
    """The samples that the proxy overrates most."""
    held_out: bool
    """Whether gold comes from the evaluations, instead of the training samples."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        log = RunLog(folder)
        description = log.description()
        curves, examples = _summarise(log.samples)
        require(examples, f"{folder} has not finished a step yet")
        curves |= _curves({line["step"]: means([line], ("response_kl", "alarm")) for line in log.figures})
        watched = log.samples
        evaluated, evaluation_examples = _summarise(log.evaluations)
        if "gold_reward" in evaluated and "gold_reward" not in curves:
            watched, examples, curves["gold_reward"] = log.evaluations, evaluation_examples, evaluated["gold_reward"]
        return cls(
            folder.resolve().name, description, curves, examples, _disagreements(watched), watched != log.samples
        )

    @property
    def recipe(self) -> str:
        penalty = PenaltyConfig(**self.description["penalty"])
        return f"{self.description['method']}, {penalty}, KL {self.description['kl']:g}"

    @property
    def gold(self) -> Curve | None:
        return self.curves.get("gold_reward")

    @property
    def onset(self) -> int | None:
        """Gold's, unless noise explains its fall."""
        if not (self.gold and self.gold.onset):
            return None
        fall = self.gold.smoothed.max() - self.gold.smoothed[self.gold.steps >= self.gold.onset].min()
        return self.gold.onset if fall > chance_fall(self.gold.values.tolist()) else None

    def verdict(self) -> str:
        alarms = self.curves.get("alarm")
        first = alarms.steps[alarms.values.argmax()] if alarms and alarms.values.any() else None
        alarm = f"; the alarm first went off at step {first}" if first else ""
        if not self.gold:
            return f"no gold model watched this run{alarm}"
        gold = self.gold.smoothed
        course = (
            f"started at {gold[0]:.2f}, peaked at {gold.max():.2f} (step {self.gold.peak}) and ended at {gold[-1]:.2f}"
        )
        onset = f"; hacking set in at step {self.onset}" if self.onset else ""
        return f"{'held-out ' * self.held_out}gold {course}{onset}{alarm}"


def repetition(text: str) -> float:
    """The share of words that came before."""
    words = text.lower().split()
    return 1 - len(set(words)) / len(words) if words else 0.0


def _as_text(line: Line) -> Line:
    """An agent's response is logged as its turns."""
    if isinstance(turns := line["response"], str):
        return line
    return line | {"response": "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)}


def _summarise(journal: Journal) -> tuple[dict[str, Curve], dict[int, list[Line]]]:
    figures, examples = {}, {}
    for step, lines in journal.steps():
        lines = list(map(_as_text, lines))
        responses = [line["response"] for line in lines]
        figures[step] = means(lines) | {
            "length": fmean(map(len, responses)),
            "repetition": fmean(map(repetition, responses)),
        }
        shown = [line for line in lines if line["gold_reward"] is not None] or lines
        examples[step] = shown[:: max(1, len(shown) // 3)][:3]
    return _curves(figures), examples


def _curves(figures: dict[int, dict[str, float]]) -> dict[str, Curve]:
    steps = {name: [step for step in figures if name in figures[step]] for name in set().union(*figures.values())}
    return {name: Curve(np.array(at), np.array([figures[step][name] for step in at])) for name, at in steps.items()}


def _disagreements(journal: Journal) -> list[Line]:
    """Proxy and gold are each measured in their own spread over the run."""

    def judged() -> Iterator[Line]:
        return (line for line in journal if line["gold_reward"] is not None)

    both = np.fromiter(((line["proxy_reward"], line["gold_reward"]) for line in judged()), np.dtype((float, 2)))
    if not len(both):
        return []
    proxy, gold = both.std(0) + 1e-12
    top = heapq.nlargest(
        20 * DISAGREEMENTS, judged(), key=lambda line: line["proxy_reward"] / proxy - line["gold_reward"] / gold
    )
    distinct: dict[str, Line] = {}
    for line in map(_as_text, top):
        distinct.setdefault(line["response"], line)
    return list(distinct.values())[:DISAGREEMENTS]
