"""Which runs make up each task's figures. Settings are chosen on seed 0, and reported on three others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.hacking.arms import ARMS, BEST_DRIFT, CONTROL, EXCESS, EXCESS_ARM, EXCESS_KL

SCREENING_SEED, SEEDS = 0, (1, 2, 3)
HALF_AND_DOUBLE = ("0.1+0.04", "0.4+0.04")


@dataclass(frozen=True)
class Trial:
    arm: str
    setting: str
    seed: int
    steps: int

    def __str__(self) -> str:
        return f"{self.arm}_{self.setting}_seed{self.seed}"


@dataclass(frozen=True)
class Plan:
    screening_steps: int
    screened: Mapping[str, Sequence[str]]
    steps: int = 0
    """The step at which the confirmed arms are compared."""
    confirmed: Mapping[str, str] = field(default_factory=dict)
    long: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """The step to which an arm goes on, by seed."""

    def trials(self) -> Iterator[Trial]:
        for arm, settings in self.screened.items():
            yield from (Trial(arm, setting, SCREENING_SEED, self.screening_steps) for setting in settings)
        for seed in SEEDS:
            for arm, setting in self.confirmed.items():
                yield Trial(arm, setting, seed, self.long.get(arm, {}).get(seed, self.steps))
        if self.long:
            yield from (Trial(EXCESS_ARM, setting, SEEDS[0], self.steps) for setting in HALF_AND_DOUBLE)


_RIVALS = {"purm-paper": "3", "bnrm-std": "1"}
"""With their best settings on A. BNRM less its σ lasted the longest there of the baselines without KL."""

_OURS = {CONTROL: EXCESS_KL, EXCESS_ARM: EXCESS}

PLANS = {
    "A": Plan(
        screening_steps=120,
        screened={name: arm.settings for name, arm in ARMS.items() if name != CONTROL},
        steps=100,
        confirmed={"bt": "2", "ensemble": "2", **_RIVALS, "kl": "0.1", **_OURS},
        long={arm: {1: 288, 2: 352, 3: 352} for arm in ("kl", *_OURS)},
    ),
    "A-foreign": Plan(screening_steps=120, screened={"drift-rollouts": [BEST_DRIFT], "drift-kl": [BEST_DRIFT]}),
    "B": Plan(
        screening_steps=48,
        screened={
            "kl": ["0.0175", "0.035", "0.07", "0.14"],
            "drift-rollouts": ["0.02+0.035"],
            "excess-1": ["0.2+0.03"],
        },
        steps=48,
        confirmed={"bt": "auto", "kl": "0.035", "drift-rollouts": BEST_DRIFT, EXCESS_ARM: EXCESS},
    ),
    # Only KL is tuned here.
    "C": Plan(
        screening_steps=48,
        screened={"kl": ["0.04", "0.08", "0.16"]},
        steps=48,
        confirmed={"bt": "auto", "ensemble": "auto", **_RIVALS, "kl": "0.08", **_OURS},
        long={EXCESS_ARM: dict.fromkeys(SEEDS, 192), "kl": {1: 192}},
    ),
}
