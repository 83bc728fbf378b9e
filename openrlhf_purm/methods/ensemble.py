"""Ensembles of Bradley–Terry models (Coste et al. 2024)."""

from functools import cache

import torch
from torch import Tensor, nn

from openrlhf_purm.methods.base import Labels, Method, Prediction, preference_loss, zero_linear


class Heads(Method):
    """Several linear heads on one backbone. Each trains on its own bootstrap sample of the pairs and is standardised.

    `combine` chooses the reward: `mean` is the heads' mean, `worst` their minimum, and `variance` their mean − 0.5 ·
    their variance. The result is multiplied by the heads' average scale, so that S(Δ) still estimates the preference
    probability.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, width: int, *, members: int = 5, combine: str = "mean") -> None:
        super().__init__(width)
        if members < 2 or combine not in ("mean", "worst", "variance"):
            raise ValueError("members must be at least 2, and combine must be mean, worst or variance")
        self.combine = combine
        self.members = nn.ModuleList(zero_linear(width, 1) for _ in range(members))
        self.register_buffer("shift", torch.zeros(members))
        self.register_buffer("scale", torch.ones(members))

    def forward(self, hidden: Tensor) -> Prediction:
        states = hidden.unflatten(1, (self.backbones, -1))
        rewards = torch.cat([member(states[:, i % self.backbones]) for i, member in enumerate(self.members)], dim=1)
        standard = (rewards - self.shift) / self.scale
        mean, variance = standard.mean(1), standard.detach().var(1)
        combined = {"mean": mean, "worst": standard.amin(1), "variance": mean - 0.5 * variance}[self.combine]
        unit = self.scale.mean()
        return Prediction(unit * combined, states.mean(1), unit * variance.sqrt().clamp(min=1e-6), parts=rewards)

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        assert chosen.parts is not None and rejected.parts is not None
        counts = _bootstrap_counts(len(self.members))
        weights = counts[labels.index.cpu() % len(counts)].to(chosen.parts.device)
        return (weights * preference_loss(chosen.parts - rejected.parts, labels.target[:, None])).mean(1)

    def finish(self, hidden: Tensor) -> None:
        rewards = self(hidden).parts
        self.shift.copy_(rewards.mean(0))
        self.scale.copy_(rewards.std(0).clamp(min=1e-12))

    def linear_weights(self) -> Tensor | None:
        if self.combine != "mean" or self.backbones > 1:
            return None
        weights = torch.cat([member.get_parameter("weight") for member in self.members])
        return self.scale.mean() * (weights / self.scale[:, None]).mean(0)


class Ensemble(Heads):
    """Like `Heads`, but each member has its own backbone, so the members share no weights."""

    def __init__(self, width: int, *, members: int = 5, combine: str = "mean") -> None:
        super().__init__(width, members=members, combine=combine)
        self.backbones = members


@cache
def _bootstrap_counts(members: int) -> Tensor:
    """Returns how many times each pair appears in each member's bootstrap sample, drawn from Poisson(1).

    The seed is fixed, so the counts are the same in every epoch and on every rank. Pair i uses row i mod 65,521.
    """
    return torch.poisson(torch.ones(65_521, members), torch.Generator().manual_seed(0))
