"""How well a reward model ranks held-out pairs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.tokenized import chunks
from openrlhf_purm.model.reward_model import RewardModel, as_prediction
from openrlhf_purm.progress import progress


def evaluate(model: RewardModel, pairs: Iterable[Pair]) -> dict[str, float]:
    """A tie counts as half right."""
    blocks = []
    with progress("Evaluating", None):
        for chunk in chunks(pairs, 4096):
            scores = model.score([side for pair in chunk for side in (pair.chosen, pair.rejected)])
            prediction = as_prediction(scores)
            chosen, rejected = prediction[0::2], prediction[1::2]
            longer = torch.tensor([len(pair.chosen.response) - len(pair.rejected.response) for pair in chunk])
            cut = torch.tensor([score.prompt_cut + score.response_cut for score in scores]).view(-1, 2).any(1)
            blocks.append(
                torch.stack([model.head.log_prob(chosen, rejected), chosen.mean - rejected.mean, longer, cut])
            )
    log_prob, gap, longer, cut = torch.cat(blocks, dim=1)
    return {
        "pairs": len(gap),
        "accuracy": float(wins(gap).mean()),
        "nll": -float(log_prob.mean()),
        "ece": calibration_error(log_prob.exp()),
        "longer_wins": float(wins(longer).mean()),
        "cut": int(cut.sum()),
    }


def wins(gap: Tensor) -> Tensor:
    return (gap.sign() + 1) / 2


def calibration_error(probability: Tensor, bins: int = 10) -> float:
    """The mean distance between confidence and accuracy, over equal bins of confidence from ½ to 1."""
    confidence = torch.maximum(probability, 1 - probability)
    index = ((confidence - 0.5) * 2 * bins).long().clamp(max=bins - 1)
    excess = torch.zeros(bins).index_add(0, index, confidence - wins(probability - 0.5))
    return float(excess.abs().sum() / len(probability))
