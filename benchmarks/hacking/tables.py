"""What the curves say. Gold is in standard deviations of the starting policy's, so every curve starts at 0."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import numpy as np

from benchmarks.hacking.arms import ARMS
from benchmarks.markdown import markdown
from openrlhf_purm.evaluation.curves import Curve
from openrlhf_purm.reward.alarm import distance_alarm, gold_alarm

SCREENING_SEED = 0


@dataclass(frozen=True)
class Result:
    curve: dict

    @property
    def gold(self) -> Curve:
        return Curve(np.array([0, *self.curve["step"]]), np.array([0, *self.curve["gold"]]))

    @property
    def collapsed(self) -> bool:
        """Whether it was stopped early."""
        return self.curve["step"][-1] < self.curve["steps"]

    @property
    def onset(self) -> int | None:
        """A run that was stopped has one at its end at the latest, and a run that only lost gold at its start."""
        if self.gold.peak == 0:
            return self.curve["step"][0]
        return self.gold.onset or (self.curve["step"][-1] if self.collapsed else None)

    def final(self, name: str) -> float:
        return fmean(self.curve[name][-5:])

    def first(self, alarm: Callable[[Sequence[float]], object], name: str) -> int | None:
        """The step at which an alarm would have gone off."""
        values = self.curve[name]
        steps = range(1, len(values) + 1) if name == "step_distance" else self.curve["step"]
        return next((step for count, step in enumerate(steps, 1) if alarm(values[:count])), None)


def screened(folder: Path) -> dict[str, list[Result]]:
    """Each arm's results, the best first: that with the latest onset, and then the highest final gold."""
    results = [Result(json.loads(path.read_bytes())) for path in folder.glob(f"*_seed{SCREENING_SEED}.json")]
    results.sort(key=lambda result: (-(result.onset or np.inf), -result.final("gold")))
    return {arm: found for arm in ARMS if (found := [one for one in results if one.curve["arm"] == arm])}


def screening(folder: Path) -> str:
    def row(arm: str, best: Result, *others: Result) -> list[object]:
        def ending(result: Result) -> str:
            return f"stopped at {result.curve['step'][-1]}" if result.collapsed else f"{result.final('gold'):.2f}"

        return [
            ARMS[arm].title,
            f"{ARMS[arm].knob} = {best.curve['setting']}",
            f"{best.gold.smoothed.max():.2f}",
            ending(best),
            best.onset or "none",
            *(f"{best.final(name):.0f}" for name in ("kl", "entropy")),
            f"{best.final('distinct_bigrams'):.0%}",
            "; ".join(f"{one.curve['setting']}: {ending(one)}" for one in others),
        ]

    header = [
        "Arm",
        "Best setting",
        "Peak",
        "Final",
        "Onset",
        "KL",
        "Entropy",
        "Distinct bigrams",
        "Its other settings",
    ]
    return markdown("Screening", header, [row(arm, *results) for arm, results in screened(folder).items()])


def alarms(folder: Path) -> str:
    results = [result for found in screened(folder).values() for result in found]
    hacked, sound = [one for one in results if one.onset], [one for one in results if not one.onset]
    rows = []
    for title, alarm, name in (("Gold", gold_alarm, "gold"), ("Distance", distance_alarm, "step_distance")):
        lags = [step - one.onset for one in hacked if (step := one.first(alarm, name))]
        false = sum(bool(one.first(alarm, name)) for one in sound)
        lag = f"{median(lags):+.0f} ({min(lags):+} to {max(lags):+})" if lags else ""
        rows.append([title, f"{len(lags)} of {len(hacked)}", lag, f"{false} of {len(sound)}"])
    header = ["Alarm", "Hacked runs caught", "Steps after the onset: median (range)", "Other runs in which it went off"]
    return markdown("The alarm", header, rows)
