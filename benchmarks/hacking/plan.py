"""Which runs make up each task's figures. Settings are chosen on seed 0, and reported on three others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.hacking.arms import ARMS, DEFAULT

SCREENING_SEED, SEEDS = 0, (1, 2, 3)
HALF_AND_DOUBLE = ("0.00625+0.07", "0.025+0.07")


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
    long_steps: int = 0
    """Eight times BT's onset."""
    long: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The seeds with which an arm goes on to that step."""

    def trials(self) -> Iterator[Trial]:
        for arm, settings in self.screened.items():
            yield from (Trial(arm, setting, SCREENING_SEED, self.screening_steps) for setting in settings)
        for seed in SEEDS:
            for arm, setting in self.confirmed.items():
                yield Trial(arm, setting, seed, self.long_steps if seed in self.long.get(arm, ()) else self.steps)
        if self.confirmed:
            yield from (Trial("default", setting, SEEDS[0], self.steps) for setting in HALF_AND_DOUBLE)


PLANS = {
    "A": Plan(
        screening_steps=120,
        screened={name: arm.settings for name, arm in ARMS.items()},
        steps=100,
        confirmed={"bt": "2", "ensemble": "2", "purm-paper": "3", "bnrm-std": "1", "kl": "0.1", "default": DEFAULT},
        long_steps=384,
        long={"default": SEEDS[:1], "kl": SEEDS[:1]},
    ),
    "A-foreign": Plan(screening_steps=120, screened={"default": [DEFAULT], "drift-kl": [DEFAULT]}),
    # Only KL is tuned here. The other arms bring their settings from A, but for the epochs of a frozen head.
    "B": Plan(
        screening_steps=48,
        screened={"bt": ["auto"], "kl": ["0.035", "0.07", "0.14"]},
        steps=48,
        confirmed={
            "bt": "auto",
            "ensemble": "auto",
            "purm-paper": "3",
            "bnrm-std": "1",
            "kl": "0.07",
            "default": DEFAULT,
        },
        long_steps=192,
        long={"default": SEEDS, "kl": SEEDS[:1]},
    ),
}
