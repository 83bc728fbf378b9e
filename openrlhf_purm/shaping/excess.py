"""Penalises rewards that rise beyond the range in which the reward model can be trusted."""

import math

import torch
from torch import Tensor

from openrlhf_purm.shaping.base import Shaping


class Excess(Shaping):
    """The penalty is max(0, r − r₀ − t)², where r₀ is the mean reward of the run's first step, which is not penalised.

    A gain of up to t = `trusted` standard deviations counts in full, and any further gain counts for less and less.
    With a weight of λ, the shaped reward peaks at r = r₀ + t + 1/(2λ). Outside a run, r₀ is the mean reward on the
    training data.
    """

    default_weight = 0.2

    def __init__(self, centre: float, spread: float, *, trusted: float = 2.0) -> None:
        super().__init__(centre, spread)
        if not 0 <= trusted < math.inf:
            raise ValueError("trusted must be finite and not negative")
        self.trusted = trusted * spread
        self.state = {"start": torch.tensor(centre), "started": torch.tensor(False)}

    def __call__(self, rewards: Tensor, prompts: Tensor) -> Tensor:
        if self.in_run and not self.state["started"]:
            return torch.zeros_like(rewards)
        return (rewards - self.state["start"] - self.trusted).clamp(min=0) ** 2

    def observe(self, rewards: Tensor, prompts: Tensor) -> None:
        if not self.state["started"]:
            self.state = {"start": rewards.mean(), "started": torch.tensor(True)}
