"""Scores pairs and their edits together, so that each prompt and each shared start is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.reward.by_hand import predict
from openrlhf_purm.uncertainty import Calibration


class Edited(NamedTuple):
    probe: str
    original: Sample
    edit: Sample


@dataclass(frozen=True)
class Scores:
    places: dict[Sample, int]
    """Each distinct sample's row in the prediction."""
    prediction: Prediction

    @classmethod
    def of(cls, model: RewardModel, pairs: Sequence[Pair], edits: Iterable[Edited]) -> Self:
        sides = [*((pair.chosen, pair.rejected) for pair in pairs), *(one[1:] for one in edits)]
        samples = list(dict.fromkeys(side for both in sides for side in both))
        return cls({sample: row for row, sample in enumerate(samples)}, predict(model, samples))

    def rows(self, sides: Iterable[Sequence[Sample]]) -> Tensor:
        """Returns the row indices of the two samples of each pair, [n, 2]."""
        return torch.tensor([[self.places[side] for side in both] for both in sides], dtype=torch.int64).view(-1, 2)

    def rows_of(self, pairs: Iterable[Pair]) -> Tensor:
        return self.rows((pair.chosen, pair.rejected) for pair in pairs)

    def calibration(self, model: RewardModel, pairs: Sequence[Pair]) -> Calibration:
        """Returns the calibration that `purm calibrate` would compute on these pairs."""
        used, rows = self.rows_of(pairs).unique(return_inverse=True)
        own = self.prediction[used]
        return Calibration.fit(own, rows, model.head.log_prob(own[rows[:, 0]], own[rows[:, 1]]).exp())
