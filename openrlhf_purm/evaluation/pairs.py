"""How well a reward model ranks held-out pairs, and whether its uncertainty knows when it does not."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.evaluation import metrics, rewardbench
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.score import as_prediction
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.penalty import Penalty


def evaluate(
    model: RewardModel,
    pairs: Iterable[Pair],
    penalty: Penalty | None = None,
    foreign: Mapping[str, Tensor] | None = None,
) -> dict[str, Any]:
    """With a `penalty`, its uncertainty is judged too, and told apart from that of each `foreign` set of samples."""
    blocks, origins = [], []
    with progress("Evaluating", None):
        for chunk in chunks(pairs, 4096):
            blocks.append(_measure(model, chunk, penalty))
            origins += [(prompt_group(pair), pair.question, pair.subset) for pair in chunk]
    groups, questions, subsets = zip(*origins, strict=True)
    log_prob, reward, length, uncertainty, cut = map(torch.cat, zip(*blocks, strict=True))
    correct = metrics.wins(reward[:, 0] - reward[:, 1])
    figures: dict[str, Any] = {
        "pairs": len(correct),
        "accuracy": float(correct.mean()),
        "interval": metrics.interval(correct, torch.tensor(groups)),
        "nll": -float(log_prob.mean()),
        "ece": metrics.calibration_error(log_prob.exp()),
        "longer_wins": float(metrics.wins(length[:, 0] - length[:, 1]).mean()),
        "length_correlation": metrics.correlation(reward.flatten(), length.flatten()),
        "cut": int(cut.any(1).sum()),
    }
    by_subset = rewardbench.subset_accuracies(subsets, questions, correct.tolist())
    details = {
        "coverage": penalty and metrics.coverage(correct, uncertainty.sum(1)),
        "auroc": {name: metrics.auroc(uncertainty.flatten(), values) for name, values in (foreign or {}).items()},
        "rewardbench": rewardbench.sections(by_subset),
        "subsets": by_subset,
    }
    return figures | {name: values for name, values in details.items() if values}


def uncertainties(model: RewardModel, samples: Iterable[Sample], penalty: Penalty) -> Tensor:
    return torch.tensor(
        [reward.uncertainty for chunk in chunks(samples, 4096) for reward in penalty(model.score(chunk))]
    )


def _measure(model: RewardModel, pairs: Sequence[Pair], penalty: Penalty | None) -> tuple[Tensor, ...]:
    """[n] log p; then, [n, 2] each, the reward, the response's characters, u and the tokens cut."""
    samples = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    scores = model.score(samples)
    prediction = as_prediction(scores)
    columns = (
        prediction.mean,
        torch.tensor([len(sample.response) for sample in samples]),
        torch.tensor([reward.uncertainty for reward in penalty(scores)] if penalty else [0] * len(scores)),
        torch.tensor([score.prompt_cut + score.response_cut for score in scores]),
    )
    return model.head.log_prob(prediction[0::2], prediction[1::2]), *(column.view(-1, 2) for column in columns)
