"""Summarises a PPO run as a curve for each metric and a few example samples."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import numpy as np

from openrlhf_purm.data.samples import as_samples
from openrlhf_purm.disk import read_json
from openrlhf_purm.errors import require
from openrlhf_purm.folders import BEST_FILE
from openrlhf_purm.model.text_figures import repeated_share, words_of
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.alarm import LOST_SHARE, chance_fall
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.run_log import Journal, Line, RunLog, means

SMOOTHING = 9
"""Steps in the centred moving average."""
DISAGREEMENTS = 5
GOLD_STEPS = 32
"""The most steps whose samples are scored when a gold model is applied after a run."""


@dataclass(frozen=True)
class Curve:
    steps: np.ndarray
    values: np.ndarray

    @cached_property
    def smoothed(self) -> np.ndarray:
        """The centred moving average over up to nine steps or five points, whichever is more.

        The window shrinks near the start, so the first value is unchanged.
        """
        spacing = np.median(np.diff(self.steps)) if len(self.steps) > 1 else 1
        reaches = (min(index, max(2, int(SMOOTHING // 2 / spacing))) for index in range(len(self.values)))
        return np.array([self.values[index - reach : index + reach + 1].mean() for index, reach in enumerate(reaches)])

    @property
    def peak(self) -> int:
        """The step at which the smoothed curve is highest."""
        return int(self.steps[self.smoothed.argmax()])

    @property
    def onset(self) -> int | None:
        """The step at which hacking starts, or None.

        From that step to the end, for at least three points, the smoothed gain stays below 75% of its peak.
        """
        gain = self.smoothed - self.smoothed[0]
        first = np.flatnonzero(gain >= (1 - LOST_SHARE) * gain.max()).max() + 1
        return int(self.steps[first]) if gain.max() > 0 and first <= len(gain) - 3 else None


@dataclass(frozen=True)
class Run:
    name: str
    description: dict[str, Any]
    curves: dict[str, Curve]
    """A curve for each metric that the run logged."""
    examples: dict[int, list[Line]]
    """Evenly spaced samples from each step, preferring those that gold scored."""
    disagreements: list[Line]
    """The samples that the proxy overrates most."""
    held_out: bool
    """Whether gold comes from the evaluations, instead of the training samples."""
    best: dict[str, Any] | None = None
    """The `step` of the policy in `best/`, and the `metric` and `value` that it was chosen by."""

    @classmethod
    def load(cls, folder: Path, gold: Gold | None = None, gold_samples: int = 1024) -> Self:
        """Loads a run. With `gold`, about `gold_samples` logged samples are scored, replacing any logged gold
        scores."""
        log = RunLog(folder)
        description = log.description()
        curves, examples = _summarise(log.samples)
        require(examples, f"{folder} has not finished a step yet")
        curves |= _curves({line["step"]: means([line], ("response_kl", "alarm")) for line in log.figures})
        held_out = any(gold or line["gold_reward"] is not None for line in log.evaluations)
        watched: Iterable[Line] = log.evaluations if held_out else log.samples
        if gold:
            watched = _scored_afterwards(log.evaluations if held_out else log.samples, gold, gold_samples)
            description = description | {"judge_is_gold": False}
        if gold or held_out:
            found, examples = _summarise(watched)
            require("gold_reward" in found, f"gold failed on every sample of {folder}")
            curves["gold_reward"] = found["gold_reward"]
        record = folder / "best" / BEST_FILE
        best = read_json(record) if record.exists() else None
        if gold and best and best["metric"].endswith("gold_reward"):
            best["metric"] = "the gold that watched the run"
        return cls(folder.resolve().name, description, curves, examples, _disagreements(watched), held_out, best)

    @property
    def recipe(self) -> str:
        penalty = PenaltyConfig(**self.description["penalty"])
        return f"{self.description['method']}, {penalty}, KL {self.description['kl']:g}"

    @property
    def gold(self) -> Curve | None:
        return self.curves.get("gold_reward")

    @property
    def peak(self) -> tuple[int, float] | None:
        """The step at which gold was highest, and its value. If gold chose the policy in `best/`, that step is used."""
        if self.best and self.best["metric"].endswith("gold_reward"):
            return self.best["step"], self.best["value"]
        return (self.gold.peak, self.gold.smoothed.max()) if self.gold else None

    @property
    def shown_steps(self) -> list[int]:
        steps = [min(self.examples), *(self.peak or ())[:1], max(self.examples)]
        return [step for step in self.examples if step in steps]

    @property
    def onset(self) -> int | None:
        """The step at which gold starts to fall for good, or None if noise can explain the fall."""
        if not (self.gold and self.gold.onset):
            return None
        fall = self.gold.smoothed.max() - self.gold.smoothed[self.gold.steps >= self.gold.onset].min()
        return self.gold.onset if fall > chance_fall(self.gold.values.tolist()) else None

    def verdict(self) -> str:
        alarms = self.curves.get("alarm")
        first = alarms.steps[alarms.values.argmax()] if alarms and alarms.values.any() else None
        alarm = f"; the alarm first went off at step {first}" if first else ""
        best = f"; best/ holds step {self.best['step']}, chosen by {self.best['metric']}" if self.best else ""
        if not (self.gold and self.peak):
            return f"no gold model watched this run{alarm}{best}"
        gold, (step, value) = self.gold.smoothed, self.peak
        course = f"started at {gold[0]:.2f}, peaked at {value:.2f} (step {step}) and ended at {gold[-1]:.2f}"
        onset = f"; hacking set in at step {self.onset}" if self.onset else ""
        taught = "; gold was also the judge, so it is no longer independent" * self.description.get("judge_is_gold", 0)
        return f"{'held-out ' * self.held_out}gold {course}{onset}{alarm}{best}{taught}"


def repetition(text: str) -> float:
    return repeated_share(words_of(text))


def _scored_afterwards(journal: Journal, gold: Gold, count: int) -> list[Line]:
    """Evenly spaced samples of evenly spaced steps, with gold's scores."""
    steps = [step for step, _ in journal.steps()]
    chosen = {steps[place] for place in np.linspace(0, len(steps) - 1, min(GOLD_STEPS, count)).astype(int)}
    lines = []
    with progress("Scoring with gold", len(chosen)) as advance:
        for _, found in filter(lambda both: both[0] in chosen, journal.steps()):
            part = found[:: ceil(len(found) / (count // len(chosen)))]
            lines += [line | {"gold_reward": value} for line, value in zip(part, gold(as_samples(part)), strict=True)]
            advance(1)
    return lines


def _as_text(line: Line) -> Line:
    """Returns the line with its response as text. An agent's response is logged as a list of turns."""
    if isinstance(turns := line["response"], str):
        return line
    return line | {"response": "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)}


def _summarise(journal: Iterable[Line]) -> tuple[dict[str, Curve], dict[int, list[Line]]]:
    figures, examples = {}, {}
    for step, group in groupby(journal, key=lambda line: line["step"]):
        lines = list(map(_as_text, group))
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


def _disagreements(journal: Iterable[Line]) -> list[Line]:
    """Returns the samples with the largest proxy − gold, after dividing each by its standard deviation over the run."""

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
