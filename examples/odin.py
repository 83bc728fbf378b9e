"""A plugin that adds a method: ODIN (Chen et al. 2024), which keeps length out of the reward.

purm train --plugin examples/odin.py --rm.method odin …
purm score RM rows.jsonl --plugin examples/odin.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from openrlhf_purm.methods import Labels, Linear, Method, Prediction, preference_loss, register


@register("odin")
class ODIN(Method):
    """Trains the sum of a quality head and a length head with the Bradley–Terry loss. The reward is the quality head.

    Extra loss terms make the length head correlate with length, the quality head not, and their weights orthogonal.
    """

    def __init__(self, width: int, *, length_weight: float = 1.0, orthogonal_weight: float = 1.0) -> None:
        super().__init__(width)
        self.length_weight, self.orthogonal_weight = length_weight, orthogonal_weight
        self.heads = Linear(width, 2, bias=False)
        torch.nn.init.normal_(self.heads.weight, std=1 / width)

    def forward(self, hidden: Tensor) -> Prediction:
        rewards = self.heads(hidden)
        overlap = F.cosine_similarity(*self.heads.weight.float(), dim=0).abs()
        return Prediction(
            rewards[:, 0], hidden, regularizer=self.orthogonal_weight * overlap.expand(len(hidden)), parts=rewards
        )

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        ranking = preference_loss(chosen.parts.sum(1) - rejected.parts.sum(1), labels.target)
        quality, length = torch.cat([chosen.parts, rejected.parts]).T
        tokens = labels.lengths.T.flatten().float()
        return ranking + self.length_weight * (correlation(quality, tokens).abs() - correlation(length, tokens))

    def linear_weights(self) -> Tensor:
        return self.heads.weight[0]


def correlation(first: Tensor, second: Tensor) -> Tensor:
    return F.cosine_similarity(first - first.mean(), second - second.mean(), dim=0)
