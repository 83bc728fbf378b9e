"""InfoRM, a reward model with an information bottleneck (Miao et al. 2024)."""

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Linear, Method, Prediction, zero_linear


class InfoRM(Method):
    """r = wᵀs with a latent s ~ N(μ(h), diag σ(h)²), and the loss is −log S(Δ) + β · KL(s ‖ N(0, I)).

    Training draws s at random, and inference uses its mean.
    """

    def __init__(self, width: int, *, latent: int = 128, beta: float = 0.1) -> None:
        super().__init__(width)
        self.beta = beta
        self.means = zero_linear(width, latent, bias=True)
        self.log_variances = zero_linear(width, latent, bias=True)
        self.score = Linear(latent, 1, bias=False)

    def forward(self, hidden: Tensor) -> Prediction:
        mean, log_variance = self.means(hidden), self.log_variances(hidden).clamp(-20, 10)
        variance = log_variance.exp()
        if not self.training:
            return Prediction(self.score(mean)[:, 0], mean, (variance @ self.score.weight[0].float() ** 2).sqrt())
        kl = (mean**2 + variance - log_variance - 1).sum(1) / 2
        latent = mean + variance.sqrt() * torch.randn_like(mean)
        return Prediction(self.score(latent)[:, 0], mean, regularizer=self.beta * kl)

    def linear_weights(self) -> Tensor:
        return self.score.weight[0] @ self.means.weight
