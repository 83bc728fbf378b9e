"""Charges for reward beyond the range in which the model's preferences can be trusted."""

import math

import torch
from torch import Tensor

from openrlhf_purm.shaping.base import Shaping


class Excess(Shaping):
    """max(0, r − r₀ − t)², where r₀ is the mean reward of a run's first step. That step pays nothing.

    A gain of up to t = `trusted` standard deviations counts in full, and each further gain for less, so that with a
    weight of λ the shaped reward is highest at r₀ + t + 1/(2λ). Outside a run, r₀ is the training data's mean.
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
