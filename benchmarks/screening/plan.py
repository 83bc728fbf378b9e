"""The arms, and which seeds each one runs with."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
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


ARMS = {
    **{f"KL {kl}": Arm(kl) for kl in (0.05, 0.1, 0.15, 0.2)},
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


def planned() -> Iterator[tuple[str, str, int]]:
    """Each run's task, arm and seed."""
    for task, kls in SCREENED_KL.items():
        for arm in (*(f"KL {kl}" for kl in kls), "excess", "default", "judge", "trained on gold"):
            yield task, arm, TUNING_SEED
        for arm in (*(f"KL {kl}" for kl in BEST_KL[task]), "default", "judge"):
            yield from ((task, arm, seed) for seed in SEEDS)


def file_of(task: str, arm: str, seed: int, folder: Path = RESULTS) -> Path:
    return folder / task / f"{arm.replace(' ', '-')}_seed{seed}.json"
