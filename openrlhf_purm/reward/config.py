"""The settings of a reward: its model, its penalty and its gold."""

import math
from dataclasses import dataclass, field
from typing import Literal

from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig

UncertaintyName = Literal["excess", "posterior", "drift", "overlap", "std", "none"]


@dataclass(frozen=True)
class PenaltyConfig:
    uncertainty: UncertaintyName | None = None
    """u, in r − λ·u: by default excess in `purm ppo`, and posterior elsewhere."""
    weight: float | None = None
    """λ: by default 0.2 for excess, 1 for posterior and std, 0.0125 for drift, 10 for overlap. 0 only logs u."""
    raw_units: bool = False
    """Leave r and u in the model's own units, instead of standardising them."""
    trusted: float = 2.0
    """The gain in reward, in standard deviations, that excess leaves alone."""
    window: int = 0
    """Measure overlap against this many recent rollouts. At 0 it is measured against the training data."""
    drift_rate: float = 0.2
    """How far drift's running mean moves towards each step's mean."""
    drift_origin: int = 128
    """Measure drift from the mean of this many first rollouts. At 0 it is measured from the training data's."""

    def __post_init__(self) -> None:
        require(self.weight is None or 0 <= self.weight < math.inf, "--penalty.weight must be finite and not negative")
        require(0 <= self.trusted < math.inf, "--penalty.trusted must be finite and not negative")
        require(min(self.window, self.drift_origin) >= 0, "--penalty.window and drift_origin must not be negative")
        require(0 < self.drift_rate <= 1, "--penalty.drift_rate must be above 0 and at most 1")
        untouched = (self.drift_rate, self.drift_origin) == (PenaltyConfig.drift_rate, PenaltyConfig.drift_origin)
        require(self.uncertainty or untouched, "drift's settings need --penalty.uncertainty drift")


@dataclass(frozen=True, kw_only=True)
class ProxyConfig(RuntimeConfig):
    model_name_or_path: str = field()
    """The reward model."""
    model_weight: float = 1.0
    """The weight of r − λ·u in the reward."""
    rule_weight: float = 1.0
    """The weight of your own reward, if you give one."""

    def total(self, model_reward: float, rule_reward: float | None) -> float:
        return self.model_weight * model_reward + self.rule_weight * (rule_reward or 0)


@dataclass(frozen=True, kw_only=True)
class GoldConfig(RuntimeConfig):
    model_name_or_path: str | None = None
    """A reward model to watch, never to train on; or a Python file that defines `score(samples)`."""
