"""The statistics of an evaluation."""

import math
from typing import Any

import torch
from scipy.stats import bootstrap
from torch import Tensor


def wins(gap: Tensor) -> Tensor:
    """1 where the gap is positive and 0 where it is negative. A tie counts as half right."""
    return (gap.sign() + 1) / 2


def interval(values: Tensor, groups: Tensor) -> tuple[float, float]:
    """A 95% bootstrap interval for the mean. It resamples whole groups, since pairs that share a prompt go together."""
    _, index, counts = groups.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(counts), dtype=torch.float64).index_add(0, index, values.double())
    if len(counts) < 2:
        return float(sums / counts), float(sums / counts)
    found = bootstrap(
        (sums.numpy(), counts.numpy()),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        paired=True,
        n_resamples=1000,
        batch=20,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(found.low), float(found.high)


def accuracy(correct: Tensor, longer: Tensor, groups: Tensor) -> dict[str, Any]:
    """The accuracy with its interval, beside that of always choosing the longer response."""
    return {
        "pairs": len(correct),
        "accuracy": float(correct.mean()),
        "interval": interval(correct, groups),
        "longer_wins": float(longer.mean()),
        "lead_over_longer": interval(correct - longer, groups),
    }


def calibration_error(probability: Tensor, bins: int = 10) -> float:
    """The mean distance between confidence and accuracy, over equal bins of confidence from ½ to 1."""
    confidence = torch.maximum(probability, 1 - probability)
    index = ((confidence - 0.5) * 2 * bins).long().clamp(max=bins - 1)
    excess = torch.zeros(bins).index_add(0, index, confidence - wins(probability - 0.5))
    return float(excess.abs().sum() / len(probability))


def auroc(familiar: Tensor, foreign: Tensor) -> float:
    """The chance that a foreign sample has the higher value."""
    ordered, foreign = familiar.double().sort().values, foreign.double().contiguous()
    below = torch.searchsorted(ordered, foreign) + torch.searchsorted(ordered, foreign, right=True)
    return float(below.double().mean() / 2 / len(ordered))


def correlation(first: Tensor, second: Tensor) -> float | None:
    value = float(torch.corrcoef(torch.stack([first.double(), second.double()]))[0, 1])
    return value if math.isfinite(value) else None


def coverage(correct: Tensor, uncertainty: Tensor) -> dict[str, float]:
    """Accuracy on the share of pairs that is least uncertain."""
    ordered = correct[uncertainty.argsort(stable=True)]
    return {f"{share}%": float(ordered[: math.ceil(len(ordered) * share / 100)].mean()) for share in (100, 75, 50, 25)}
