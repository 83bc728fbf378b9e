"""Measures a new model on prompts that it did not train on, when the user has given no test pairs."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from openrlhf_purm import metrics
from openrlhf_purm.training.states import PairStates

FEWEST_PAIRS, MOST_HELD = 200, 1000
"""Nothing is held out of fewer than FEWEST_PAIRS, since a tenth of them would be too few to measure anything."""


class HeldOut(NamedTuple):
    data: PairStates
    log_probs: Tensor
    """[m] The log-probability of each label, from a model that did not train on its prompt."""

    def figures(self, source: str) -> dict[str, Any]:
        """Returns the accuracy and its interval, for the model's card."""
        lengths, correct = self.data.lengths[self.data.pairs], metrics.wins(self.log_probs.exp() - 0.5)
        found = metrics.accuracy(correct, metrics.wins(lengths[:, 0] - lengths[:, 1]), self.data.columns["group"])
        return {"data": source} | {name: list(one) if isinstance(one, tuple) else one for name, one in found.items()}


def set_aside(data: Any, share: float) -> tuple[Any, Any]:
    """The tokenized pairs to train on, and any that are held out. Every rank and every seed gets the same."""
    groups, read = data.data["group"].to_numpy(), ~data.data["augmented"].to_numpy()
    distinct, counts = np.unique(groups[read], return_counts=True)  # They are hashes, so this order is random.
    held = np.isin(groups, distinct[counts.cumsum() <= min(share * read.sum(), MOST_HELD)])
    if read.sum() < FEWEST_PAIRS or not held.any():
        return data, None
    return data.select(np.flatnonzero(~held)), data.select(np.flatnonzero(held & read))
