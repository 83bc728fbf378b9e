"""Bayesian Reward Model Ensembles (Yan et al. 2024)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from openrlhf_purm.methods.base import Labels, Method, Prediction, zero_linear


class BRME(Method):
    """Several Gaussian heads regress on ±10(p − ½), where p is a trained Bradley–Terry model's preference probability.

    Each head trains on its own share of the pairs. The nominal head is the one with the smallest σ, and r = `nominal` ·
    (that head's mean) + (1 − `nominal`) · (the smallest mean of any head).
    """

    teacher = "bt"

    def __init__(self, width: int, *, heads: int = 5, nominal: float = 0.4) -> None:
        super().__init__(width)
        self.nominal = nominal
        self.means = zero_linear(width, heads, bias=True)
        self.spreads = zero_linear(width, heads, bias=True)

    def forward(self, hidden: Tensor) -> Prediction:
        means, stds = self.means(hidden), F.softplus(self.spreads(hidden)) + 1e-3
        std, surest = stds.min(1)
        reward = self.nominal * means.gather(1, surest[:, None])[:, 0] + (1 - self.nominal) * means.amin(1)
        return Prediction(reward, hidden, std, parts=torch.stack([means, stds], dim=2))

    def log_prob(self, chosen: Prediction, rejected: Prediction) -> Tensor:
        """log S(Δ / 5). The heads learn Δ = 20(p − ½), and logit(p) ≈ 4(p − ½) near p = ½, so Δ / 5 ≈ logit(p)."""
        return F.logsigmoid((chosen.mean - rejected.mean) / 5)

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        def regress(side: Prediction, value: Tensor) -> Tensor:
            assert side.parts is not None
            mean, std = side.parts[torch.arange(len(value)), labels.index % side.parts.shape[1]].unbind(1)
            return F.gaussian_nll_loss(mean, value, std**2)

        value = 10 * (labels.target - 0.5)
        return (regress(chosen, value) + regress(rejected, -value)) / 2
