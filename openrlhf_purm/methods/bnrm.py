"""The Bayesian Non-negative Reward Model (arXiv 2602.10623)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openrlhf_purm.methods.base import Linear, Method, Prediction

FLOOR = 1e-6
"""The lower bound of a Weibull mean. Clamping to it acts as a ReLU, but stays above zero so that the KL is finite."""


@dataclass(frozen=True)
class Weibull:
    """A Weibull distribution, given by its mean m and shape k."""

    mean: Tensor
    shape: Tensor

    @property
    def log_scale(self) -> Tensor:
        """ln ℓ, where ℓ = m / Γ(1 + 1/k)"""
        return self.mean.log() - torch.lgamma(1 + 1 / self.shape)

    @property
    def log_moment_ratio(self) -> Tensor:
        """ln c, where c = E[x²] / E[x]² = Γ(1 + 2/k) / Γ(1 + 1/k)²"""
        return torch.lgamma(1 + 2 / self.shape) - 2 * torch.lgamma(1 + 1 / self.shape)

    def sample(self) -> Tensor:
        """ℓ · (−ln(1 − ε))^(1/k), with ε uniform"""
        exponential = -torch.log1p(-torch.rand_like(self.mean))
        return torch.exp(self.log_scale + exponential.clamp(min=1e-10).log() / self.shape)

    def kl_to_gamma(self, alpha: float, beta: float) -> Tensor:
        """γα/k − α ln ℓ + ln k + βm − γ − 1 − α ln β + ln Γ(α), where γ is Euler's constant"""
        constant = math.lgamma(alpha) - alpha * math.log(beta) - np.euler_gamma - 1
        return alpha * (np.euler_gamma / self.shape - self.log_scale) + self.shape.log() + beta * self.mean + constant


def reward_variance(theta: Weibull, phi: Weibull) -> Tensor:
    """Var θᵀΦ = Σⱼ (mⱼwⱼ)² · (c(kⱼ)c(κⱼ) − 1)"""
    excess = torch.expm1(theta.log_moment_ratio + phi.log_moment_ratio).clamp(min=0)
    return ((theta.mean * phi.mean) ** 2 * excess).sum(-1)


class BNRM(Method):
    """r = θᵀΦ + b, with a sample's factors θ and their weights Φ both Weibull.

    Training draws r at random and minimises −log S(r₁ − r₂) + η · (KL(θ) + KL(Φ)). Each KL is to the prior
    Gamma(`alpha`, `beta`), and is averaged over the factors. Inference uses the means.
    """

    frozen_lr = 1e-4

    def __init__(
        self,
        width: int,
        *,
        factors: int = 1024,
        eta: float = 1e-5,
        alpha: float = 1.0,
        beta: float = 1.0,
        mlp_width: int = 1024,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(width)
        if min(factors, mlp_width, alpha, beta) <= 0 or eta < 0:
            raise ValueError("factors, mlp_width, alpha and beta must be positive, and eta must not be negative")
        self.eta, self.prior = eta, (alpha, beta)

        def mlp(inputs: int, outputs: int) -> Any:
            return nn.Sequential(Linear(inputs, mlp_width), nn.ReLU(), Linear(mlp_width, outputs))

        self.dropout = nn.Dropout(dropout)
        self.theta_mean = mlp(width, factors)
        self.theta_shape = mlp(width, factors)
        self.phi_mean = nn.Parameter(torch.empty(factors).uniform_(-1, 1) / math.sqrt(factors))
        self.phi_shape = mlp(1, 1)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Prediction:
        hidden, weights = self.dropout(hidden), self.phi_mean.float().relu()
        theta = _weibull(self.theta_mean(hidden), self.theta_shape(hidden))
        phi = _weibull(weights, self.phi_shape(weights[:, None]).squeeze(-1))
        if not self.training:
            return Prediction(theta.mean @ phi.mean + self.bias, theta.mean, reward_variance(theta, phi).sqrt())
        kl = theta.kl_to_gamma(*self.prior).mean(-1) + phi.kl_to_gamma(*self.prior).mean()
        return Prediction(theta.sample() @ phi.sample() + self.bias, theta.mean, regularizer=self.eta * kl)

    def keep_factors(self, kept: Tensor) -> None:
        self.phi_mean = nn.Parameter(self.phi_mean[kept])
        for *_, last in (self.theta_mean, self.theta_shape):
            last.weight, last.bias = nn.Parameter(last.weight[kept]), nn.Parameter(last.bias[kept])
            last.out_features = len(kept)


def _weibull(mean: Tensor, shape: Tensor) -> Weibull:
    return Weibull(mean.clamp(FLOOR, 1e4), 1 + F.softplus(shape))
