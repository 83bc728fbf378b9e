"""PURM's uncertainty: how much a sample's reward distribution overlaps those of a population."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty, population_std
from openrlhf_purm.uncertainty.calibration import Calibration

NODES = 2048
WARM_UP = 100
"""A rolling window gives no penalty until it has seen this many rollouts."""


def bhattacharyya(mean1: Tensor, std1: Tensor, mean2: Tensor, std2: Tensor) -> Tensor:
    """BC = √(2σ₁σ₂ / (σ₁² + σ₂²)) · exp(−(μ₁ − μ₂)² / (4(σ₁² + σ₂²)))"""
    variance = std1**2 + std2**2
    return torch.sqrt(2 * std1 * std2 / variance) * torch.exp(-((mean1 - mean2) ** 2) / (4 * variance))


class Overlap(Uncertainty):
    """u = the mean Bhattacharyya coefficient (BC) between a sample and a population. It lies between 0 and 1.

    The population is the last `window` rollouts, or the reference population if `window` is 0. Because BC = ∫ √p √q,
    only the sum Σ √q over the population is needed. That sum is stored on a grid, so the cost does not grow with the
    population. The few distributions that are too narrow for the grid, or lie outside it, are compared one by one.
    """

    default_weight = 10.0

    def __init__(self, calibration: Calibration, *, window: int = 0) -> None:
        super().__init__(calibration)
        if window < 0:
            raise ValueError("window must not be negative")
        self.window = window
        self.stored = torch.stack([calibration.population_mean, population_std(calibration, "overlap")])
        reach = float(16 * calibration.reward_std + 8 * self.stored[1].median())
        self.grid, self.spacing = (
            calibration.reward_mean + torch.linspace(-reach, reach, NODES),
            2 * reach / (NODES - 1),
        )
        self.state = {"window": torch.empty(2, 0)} if window else {}
        self.restore(self.state)

    @property
    def population(self) -> Tensor:
        """[2, n] Means and standard deviations, the oldest first."""
        return self.state.get("window", self.stored)

    def __call__(self, prediction: Prediction) -> Tensor:
        size, new = self.population.shape[1], _distributions(prediction)
        if size < min(self.window, WARM_UP):
            return torch.zeros_like(prediction.mean)
        fits, totals = self._fits(new), torch.empty_like(prediction.mean)
        on_grid = torch.cat([roots @ self.roots.float() for roots in self._roots(new[:, fits])])
        totals[fits] = on_grid + _summed(new[:, fits], self.misfits)
        totals[~fits] = _summed(new[:, ~fits], self.population)
        return (totals / size).clamp(0, 1)

    def observe(self, prediction: Prediction) -> None:
        if self.window:
            new = _distributions(prediction)
            seen = torch.cat([self.population, new], dim=1)
            self.state = {"window": seen[:, -self.window :]}
            self._update(new, gone=seen[:, : -self.window])

    def restore(self, state: dict[str, Tensor]) -> None:
        super().restore(state)
        self.roots, self.misfits = torch.zeros(NODES, dtype=torch.float64), torch.empty(2, 0)
        self._update(self.population, gone=torch.empty(2, 0))

    def _update(self, new: Tensor, gone: Tensor) -> None:
        for sign, changed in ((1, new), (-1, gone)):
            for roots in self._roots(changed[:, self._fits(changed)]):
                self.roots += sign * roots.sum(0)
        misfits = torch.cat([self.misfits, new[:, ~self._fits(new)]], dim=1)
        self.misfits = misfits[:, int((~self._fits(gone)).sum()) :]

    def _fits(self, distributions: Tensor) -> Tensor:
        """Returns which distributions the grid resolves. For those, a sum over it is within 1e-4 of the integral."""
        mean, std = distributions
        return (std >= self.spacing) & (mean - 4 * std >= self.grid[0]) & (mean + 4 * std <= self.grid[-1])

    def _roots(self, distributions: Tensor) -> Iterator[Tensor]:
        """√(density · spacing) at each node, as [n, NODES] in blocks."""
        for mean, std in distributions[..., None].split(256, dim=1):
            exponent = -(((self.grid - mean) / (2 * std)) ** 2)
            yield exponent.clamp(min=-40).exp() * (self.spacing / (std * math.sqrt(2 * math.pi))).sqrt()


def _distributions(prediction: Prediction) -> Tensor:
    assert prediction.std is not None
    return torch.stack([prediction.mean, prediction.std])


def _summed(new: Tensor, population: Tensor) -> Tensor:
    blocks = new[..., None].split(max(1, 2**18 // max(1, population.shape[1])), dim=1)
    return torch.cat([bhattacharyya(mean, std, *population).sum(-1) for mean, std in blocks])
