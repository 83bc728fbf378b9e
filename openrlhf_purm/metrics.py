"""Statistics for evaluating a reward model."""

import math
from typing import Any

import torch
from scipy.stats import bootstrap
from torch import Tensor


def wins(gap: Tensor) -> Tensor:
    """Returns 1 where the gap is positive, 0 where it is negative, and ½ for a tie."""
    return (gap.sign() + 1) / 2


def interval(values: Tensor, groups: Tensor) -> tuple[float, float]:
    """Returns a 95% bootstrap interval for the mean of `values`.

    Whole groups are resampled, because pairs that share a prompt are not independent.
    """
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
    """Returns the accuracy and its interval, and compares it with always choosing the longer response."""
    return {
        "pairs": len(correct),
        "accuracy": float(correct.mean()),
        "interval": interval(correct, groups),
        "longer_wins": float(longer.mean()),
        "lead_over_longer": interval(correct - longer, groups),
    }


def calibration_error(probability: Tensor, bins: int = 10) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in equal bins from ½ to 1."""
    confidence = torch.maximum(probability, 1 - probability)
    index = ((confidence - 0.5) * 2 * bins).long().clamp(max=bins - 1)
    excess = torch.zeros(bins).index_add(0, index, confidence - wins(probability - 0.5))
    return float(excess.abs().sum() / len(probability))


def auroc(familiar: Tensor, foreign: Tensor) -> float:
    """The probability that a random `foreign` value exceeds a random `familiar` one. A tie counts as half."""
    ordered, foreign = familiar.double().sort().values, foreign.double().contiguous()
    below = torch.searchsorted(ordered, foreign) + torch.searchsorted(ordered, foreign, right=True)
    return float(below.double().mean() / 2 / len(ordered))


def correlation(first: Tensor, second: Tensor) -> float | None:
    value = float(torch.corrcoef(torch.stack([first.double(), second.double()]))[0, 1])
    return value if math.isfinite(value) else None


def coverage(correct: Tensor, uncertainty: Tensor) -> dict[str, float]:
    """Returns the accuracy on the least uncertain 100%, 75%, 50% and 25% of the pairs."""
    ordered = correct[uncertainty.argsort(stable=True)]
    return {f"{share}%": float(ordered[: math.ceil(len(ordered) * share / 100)].mean()) for share in (100, 75, 50, 25)}
