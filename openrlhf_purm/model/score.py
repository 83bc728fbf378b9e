"""What a model says about one sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from openrlhf_purm.methods.base import Prediction


@dataclass(frozen=True)
class Score:
    """One sample's score. Apart from rounding, it does not depend on the other samples that were scored."""

    mean: float
    """The reward, in standard deviations from the mean of the reference population."""
    raw_mean: float
    raw_std: float | None
    features: np.ndarray
    prompt_cut: int
    response_cut: int
    tokens: int = 0
    """The number of tokens that the model read."""

    def proxy_reward(self, raw_units: bool) -> float:
        return self.raw_mean if raw_units else self.mean


def as_prediction(scores: Sequence[Score]) -> Prediction:
    """Stacks the raw values of some scores into tensors."""
    std = None if scores[0].raw_std is None else torch.tensor([score.raw_std for score in scores])
    features = torch.from_numpy(np.stack([score.features for score in scores]))
    return Prediction(torch.tensor([score.raw_mean for score in scores]), features, std)
