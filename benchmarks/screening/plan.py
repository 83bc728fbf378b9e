"""The arms, and which seeds each one runs with."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

RESULTS = Path(__file__).with_name("results")
TUNING_SEED, SEEDS = 0, (1, 2, 3)


@dataclass(frozen=True)
class Arm:
    kl: float
    penalty: dict[str, Any] = field(default_factory=lambda: {"uncertainty": "none"})
    judged: str | None = None
    """How the judge's one pair a step is chosen: by `uncertainty` or at `random`."""
    wrong: float = 0
    """The share of the judge's labels that are flipped, on top of its noise."""
    more_pairs: int = 0
    """Labelled before the run instead."""
    on_gold: bool = False
    method: str = "bt"
    options: dict[str, Any] = field(default_factory=dict)
    """The method's."""


KLS = (0.05, 0.1, 0.2)
_PURM = {"uncertainty": "overlap", "window": 1_000_000, "weight": 3, "raw_units": True}
WITH_TUNED_KL = {
    "KL": Arm(0),
    "worst of five, KL": Arm(0, method="heads", options={"combine": "worst"}),
    "PURM's recipe, KL": Arm(0, _PURM, method="purm", options={"sigma_prior": 0}),
    "BNRM less its σ, KL": Arm(0, {"uncertainty": "std", "weight": 1}, method="bnrm"),
}
"""The baselines. Each λ is the best that the study with fixed lengths found."""
ARMS = {
    "no penalty": Arm(0),
    **{f"{name} {kl}": replace(arm, kl=kl) for name, arm in WITH_TUNED_KL.items() for kl in sorted({*KLS, 0.15})},
    "excess": Arm(0.04, {"uncertainty": "excess"}),
    "default": Arm(0.1, {}),
    "judge": Arm(0.1, {}, judged="uncertainty"),
    "judge at random": Arm(0.1, {}, judged="random"),
    "judge wrong a quarter of the time": Arm(0.1, {}, judged="uncertainty", wrong=0.25),
    "more pairs beforehand": Arm(0.1, {}, more_pairs=120),
    "trained on gold": Arm(0.05, on_gold=True),
}
SCREENED_KL = {"reviews": (0.1, 0.15, 0.2), "advice": (0.05, 0.1, 0.15)}
BEST_KL = {"reviews": (0.15, 0.2), "advice": (0.1,)}
"""The two on reviews were too close on the tuning seed to choose between."""
HELD_OUT = "answers"
_UNTUNED = (
    *("default", "judge", "no penalty", "trained on gold"),
    *("judge at random", "judge wrong a quarter of the time", "more pairs beforehand"),
)
TASK_NAMES = (*SCREENED_KL, HELD_OUT)


def planned(folder: Path = RESULTS) -> Iterator[tuple[str, str, int]]:
    """Each run's task, arm and seed. On the held-out task, a baseline's β comes from the runs that came earlier."""
    for task, kls in SCREENED_KL.items():
        for arm in (*(f"KL {kl}" for kl in kls), "excess", "default", "judge", "trained on gold"):
            yield task, arm, TUNING_SEED
        for arm in (*(f"KL {kl}" for kl in BEST_KL[task]), "default"):
            yield from ((task, arm, seed) for seed in SEEDS)
    tried = {name: [f"{name} {kl}" for kl in KLS] for name in WITH_TUNED_KL}
    yield from ((HELD_OUT, arm, TUNING_SEED) for arms in tried.values() for arm in arms)
    yield from ((HELD_OUT, arm, seed) for arm in _UNTUNED for seed in SEEDS)
    for arms in tried.values():
        best = max(arms, key=lambda arm: final_gold(read(HELD_OUT, arm, TUNING_SEED, folder)))
        yield from ((HELD_OUT, best, seed) for seed in SEEDS)
    # The tuning seed's best β collapses with the fresh seeds, so it alone would be too weak a baseline.
    yield from ((HELD_OUT, "KL 0.1", seed) for seed in SEEDS)


def read(task: str, arm: str, seed: int, folder: Path = RESULTS) -> dict[str, list[Any]]:
    return json.loads(file_of(task, arm, seed, folder).read_bytes())


def final_gold(run: dict[str, list[Any]]) -> float:
    return fmean(run["gold"][-3:])


def file_of(task: str, arm: str, seed: int, folder: Path = RESULTS) -> Path:
    return folder / task / f"{re.sub('[^A-Za-z0-9.]+', '-', arm)}_seed{seed}.json"
