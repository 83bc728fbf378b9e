"""The Probabilistic Uncertain Reward Model (arXiv 2503.22480)."""

import math

import torch
import torch.nn.functional as F
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from openrlhf_purm.methods.base import Prediction, zero_linear
from openrlhf_purm.methods.bt import BradleyTerry

MIN_SIGMA, MAX_SIGMA = 1e-3, 2.0
"""The bounds on σ. Preference data barely constrains σ, and the quadrature loses accuracy above this range."""

_NODES, _WEIGHTS = hermegauss(32)


def log_expected_sigmoid(mean: Tensor, std: Tensor) -> Tensor:
    """log E[S(z)] for z ~ N(mean, std²), by Gauss–Hermite quadrature."""
    z = mean[..., None] + std[..., None] * mean.new_tensor(_NODES)
    return torch.logsumexp(F.logsigmoid(z) + mean.new_tensor(_WEIGHTS / _WEIGHTS.sum()).log(), dim=-1)


class PURM(BradleyTerry):
    """r ~ N(μ, σ²), and the loss is −log E[S(z)] with z ~ N(μ₁ − μ₂, σ₁² + σ₂²).

    A weak prior, `sigma_prior` · (log σ)², keeps σ away from its bounds. `bounded` applies the upper bound. It is
    false for the PURM authors' checkpoints, which were trained without one.
    """

    def __init__(self, width: int, *, sigma_prior: float = 0.01, bounded: bool = True) -> None:
        super().__init__(width)
        self.sigma_prior, self.bounded = sigma_prior, bounded
        self.spread = zero_linear(width, 1, bias=True)

    def forward(self, hidden: Tensor) -> Prediction:
        log_sigma = self.spread(hidden).squeeze(-1)
        if self.bounded:
            log_sigma = math.log(MAX_SIGMA) + F.logsigmoid(log_sigma)
        sigma = log_sigma.exp().clamp(min=MIN_SIGMA)
        return Prediction(self.score(hidden).squeeze(-1), hidden, sigma, self.sigma_prior * log_sigma**2)

    def log_prob(self, chosen: Prediction, rejected: Prediction) -> Tensor:
        assert chosen.std is not None and rejected.std is not None
        return log_expected_sigmoid(chosen.mean - rejected.mean, torch.hypot(chosen.std, rejected.std))
