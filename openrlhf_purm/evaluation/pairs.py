"""How well a reward model ranks held-out pairs, and whether its uncertainty knows when it does not."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.evaluation import metrics, rewardbench
from openrlhf_purm.model.card import public_name
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.score import as_prediction
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.penalty import Penalty, resolve

log = logging.getLogger(__name__)


def measuring(model: RewardModel, uncertainty: str | None = None) -> Penalty:
    """A penalty that measures this uncertainty of the model."""
    return Penalty(model.calibration, resolve(PenaltyConfig(uncertainty, weight=1)))


def evaluate(
    model: RewardModel,
    pairs: Iterable[Pair],
    penalty: Penalty | None = None,
    foreign: Mapping[str, Tensor] | None = None,
) -> dict[str, Any]:
    """With a `penalty`, its uncertainty is judged too, and told apart from that of each `foreign` set of samples."""
    return _evaluate(model, pairs, penalty, foreign)[0]


def evaluate_for_card(model: RewardModel, source: PairSource) -> dict[str, Any]:
    """Also notes the result among the facts of the model's card."""
    figures = evaluate(model, source.read(tally := Tally()))
    log.info(f"{source.names[0]}: {tally.reading}")
    kept = {name: figures[name] for name in ("pairs", "accuracy", "longer_wins")}
    held_out = {"data": public_name(source.names[0]), "interval": list(figures["interval"]), **kept}
    model.facts = model.facts | {"held_out": held_out}
    return figures


def compare(models: Mapping[str, RewardModel], pairs: Sequence[Pair]) -> dict[str, dict[str, Any]]:
    """Each model's figures. All but the first also have their `lead` in accuracy over it, with a paired interval."""
    results = {
        name: _evaluate(one, pairs, measuring(one) if one.calibration else None, None) for name, one in models.items()
    }
    (_, first), *others = results.values()
    groups = torch.tensor(list(map(prompt_group, pairs)))
    for figures, correct in others:
        figures |= {"lead": float((correct - first).mean()), "lead_interval": metrics.interval(correct - first, groups)}
    return {name: figures for name, (figures, _) in results.items()}


def _evaluate(
    model: RewardModel, pairs: Iterable[Pair], penalty: Penalty | None, foreign: Mapping[str, Tensor] | None
) -> tuple[dict[str, Any], Tensor]:
    """The figures, and whether each pair was ranked as labelled."""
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
    return figures | {name: values for name, values in details.items() if values}, correct


def uncertainties(model: RewardModel, samples: Iterable[Sample], penalty: Penalty) -> Tensor:
    return torch.cat([penalty.measure(as_prediction(model.score(chunk))) for chunk in chunks(samples, 4096)])


def _measure(model: RewardModel, pairs: Sequence[Pair], penalty: Penalty | None) -> tuple[Tensor, ...]:
    """[n] log p; then, [n, 2] each, the reward, the response's characters, u and the tokens cut."""
    samples = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    scores = model.score(samples)
    prediction = as_prediction(scores)
    columns = (
        prediction.mean,
        torch.tensor([len(sample.response) for sample in samples]),
        penalty.measure(prediction) if penalty else torch.zeros(len(scores)),
        torch.tensor([score.prompt_cut + score.response_cut for score in scores]),
    )
    return model.head.log_prob(prediction[0::2], prediction[1::2]), *(column.view(-1, 2) for column in columns)
