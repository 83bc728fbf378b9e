"""PURM's uncertainty: how much a sample's reward distribution overlaps those of a population."""

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty, population_std
from openrlhf_purm.uncertainty.calibration import Calibration

WARM_UP = 100
"""A rolling window gives no penalty until it has seen this many rollouts."""


def bhattacharyya(mean1: Tensor, std1: Tensor, mean2: Tensor, std2: Tensor) -> Tensor:
    """BC = √(2σ₁σ₂ / (σ₁² + σ₂²)) · exp(−(μ₁ − μ₂)² / (4(σ₁² + σ₂²)))"""
    variance = std1**2 + std2**2
    return torch.sqrt(2 * std1 * std2 / variance) * torch.exp(-((mean1 - mean2) ** 2) / (4 * variance))


class Overlap(Uncertainty):
    """u = the mean BC with a population, between 0 and 1.

    The population is the last `window` rollouts, or the stored one if `window` is 0.
    """

    default_weight = 10.0

    def __init__(self, calibration: Calibration, window: int) -> None:
        super().__init__(calibration)
        self.window = window
        self.stored = torch.stack([calibration.population_mean, population_std(calibration, "overlap")])
        self.state = {"window": torch.empty(2, 0)} if window else {}

    def __call__(self, prediction: Prediction) -> Tensor:
        assert prediction.std is not None
        means, stds = self.state.get("window", self.stored)
        if len(means) < min(self.window, WARM_UP):
            return torch.zeros_like(prediction.mean)
        blocks = torch.stack([prediction.mean, prediction.std])[..., None].split(max(1, 2**18 // len(means)), dim=1)
        return torch.cat([bhattacharyya(mean, std, means, stds).mean(-1) for mean, std in blocks])

    def observe(self, prediction: Prediction) -> None:
        assert prediction.std is not None
        if self.window:
            seen = torch.cat([self.state["window"], torch.stack([prediction.mean, prediction.std])], dim=1)
            self.state = {"window": seen[:, -self.window :]}
