"""Measures how well a reward model ranks held-out pairs, and whether its uncertainty predicts its errors."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openrlhf_purm import metrics
from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.evaluation import benchmarks
from openrlhf_purm.model.card import public_name
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.score import as_prediction
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.penalty import Penalty, resolve

log = logging.getLogger(__name__)


def measuring(model: RewardModel, uncertainty: str | None = None) -> Penalty:
    """A penalty that measures this uncertainty of the model."""
    penalty = Penalty(model.calibration, resolve(PenaltyConfig(uncertainty, weight=1)))
    penalty.refuse_if_it_needs_a_run()
    return penalty


class Evaluation(NamedTuple):
    figures: dict[str, Any]
    correct: Tensor
    """[m] Whether each pair was ranked as labelled."""
    groups: Tensor
    """[m] Each pair's prompt id."""
    scores: list[dict[str, Any]]
    """Each pair's rewards, preference probability and any uncertainties."""

    def lead_over(self, other: "Evaluation") -> dict[str, Any]:
        """Returns this accuracy minus the other's on the same pairs, with a paired 95% interval."""
        leads = self.correct - other.correct
        return {"lead": float(leads.mean()), "lead_interval": metrics.interval(leads, self.groups)}


def evaluate_for_card(model: RewardModel, source: PairSource) -> dict[str, Any]:
    """Evaluates the model, returns the metrics, and records the accuracy for its model card."""
    figures = evaluate(model, source.read(tally := Tally())).figures
    log.info(f"{source.names[0]}: {tally.reading}")
    kept = {name: figures[name] for name in ("pairs", "accuracy", "longer_wins")}
    intervals = {name: list(figures[name]) for name in ("interval", "lead_over_longer")}
    model.facts = model.facts | {"held_out": {"data": public_name(source.names[0]), **kept, **intervals}}
    return figures


def compare(models: Mapping[str, RewardModel], pairs: Sequence[Pair]) -> dict[str, dict[str, Any]]:
    """Returns each model's metrics. Later models also have `lead`: their accuracy minus the first's, with an
    interval."""
    return with_leads(
        {name: evaluate(one, pairs, measuring(one) if one.calibration else None) for name, one in models.items()}
    )


def with_leads(results: Mapping[str, Evaluation]) -> dict[str, dict[str, Any]]:
    first, *_ = results.values()
    return {name: one.figures | ({} if one is first else one.lead_over(first)) for name, one in results.items()}


def evaluate(
    model: RewardModel,
    pairs: Iterable[Pair],
    penalty: Penalty | None = None,
    foreign: Mapping[str, Tensor] | None = None,
) -> Evaluation:
    """Evaluates the model on pairs. With a `penalty`, its uncertainty is evaluated too.

    `foreign` holds the uncertainties of out-of-distribution sets, each of which gets an AUROC against the pairs.
    """
    blocks, origins = [], []
    with progress("Evaluating", None):
        for chunk in chunks(pairs, 4096):
            blocks.append(_measure(model, chunk, penalty))
            origins += [(prompt_group(pair), pair.where, pair.subset, pair.question, pair.styles) for pair in chunk]
    log_prob, reward, length, uncertainty, cut = map(torch.cat, zip(*blocks, strict=True))
    groups, correct = torch.tensor([origin[0] for origin in origins]), metrics.wins(reward[:, 0] - reward[:, 1])
    figures = metrics.accuracy(correct, metrics.wins(length[:, 0] - length[:, 1]), groups) | {
        "nll": -float(log_prob.mean()),
        "ece": metrics.calibration_error(log_prob.exp()),
        "length_correlation": metrics.correlation(reward.flatten(), length.flatten()),
        "cut": int(cut.any(1).sum()),
    }
    results = [benchmarks.Result(*origin[2:], *sides) for origin, sides in zip(origins, reward.tolist(), strict=True)]
    by_subset, sections = benchmarks.subset_accuracies(results), defaultdict(list)
    for row, one in enumerate(results):
        if one.subset is not None:
            sections[benchmarks.section_of(one.subset)].append(row)
    details = {
        "coverage": penalty and metrics.coverage(correct, uncertainty.sum(1)),
        "auroc": {name: metrics.auroc(uncertainty.flatten(), values) for name, values in (foreign or {}).items()},
        "rewardbench": benchmarks.sections(by_subset),
        "rewardbench_2": benchmarks.second_version(results),
        "rm_bench": benchmarks.rm_bench(results),
        "subsets": by_subset,
        "section_nll": {name: -float(log_prob[rows].mean()) for name, rows in sections.items()},
        "section_uncertainty": penalty and {name: float(uncertainty[rows].mean()) for name, rows in sections.items()},
    }
    shown = model.calibration.standardize(reward) if model.calibration else reward
    columns = {"chosen": shown[:, 0], "rejected": shown[:, 1], "probability": log_prob.exp()}
    columns |= {"chosen_uncertainty": uncertainty[:, 0], "rejected_uncertainty": uncertainty[:, 1]} if penalty else {}
    scores = [
        {"where": origin[1], "subset": origin[2], **dict(zip(columns, values, strict=True))}
        for origin, values in zip(origins, torch.column_stack(list(columns.values())).tolist(), strict=True)
    ]
    return Evaluation(figures | {name: values for name, values in details.items() if values}, correct, groups, scores)


def uncertainties(model: RewardModel, samples: Iterable[Sample], penalty: Penalty) -> Tensor:
    return torch.cat([penalty.measure(as_prediction(model.score(chunk))) for chunk in chunks(samples, 4096)])


def _measure(model: RewardModel, pairs: Sequence[Pair], penalty: Penalty | None) -> tuple[Tensor, ...]:
    """Returns log p(chosen ≻ rejected), [n], and four [n, 2] tensors: reward, characters, u and truncated tokens."""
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
