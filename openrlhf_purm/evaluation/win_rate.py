"""How often one policy's responses beat another's, and how often they would at equal length."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.special import expit
from scipy.stats import bootstrap

from openrlhf_purm import metrics
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import require

RIDGE = 0.01
"""The L2 penalty of the length regression. It keeps the fit finite when length or the policy decides every pair."""


def matched(first: Iterable[Sample], second: Iterable[Sample]) -> list[tuple[Sample, Sample]]:
    """Pairs each response in `first` with one in `second` that has the same prompt. No response is used twice."""
    waiting = defaultdict(list)
    for sample in second:
        waiting[sample.context].append(sample)
    return [(sample, waiting[sample.context].pop(0)) for sample in first if waiting[sample.context]]


def win_rates(pairs: Sequence[tuple[Sample, Sample]], verdicts: Sequence[float | None]) -> dict[str, Any]:
    """Returns the first side's win rates. A tie counts as half, and the intervals are 95% bootstraps over prompts."""
    judged = [(pair, verdict) for pair, verdict in zip(pairs, verdicts, strict=True) if verdict is not None]
    require(judged, "gold gave no verdict on any pair")
    wins = np.array([verdict for _, verdict in judged])
    lengths = np.array([[len(side.response) for side in pair] for pair, _ in judged])
    _, groups = np.unique([first.group for (first, _), _ in judged], return_inverse=True)
    gaps = lengths[:, 0] - lengths[:, 1]
    longer = np.tanh(gaps / (gaps.std() or 1))

    def controlled(drawn: np.ndarray) -> float:
        return _at_equal_length(wins, longer, np.bincount(drawn, minlength=groups.max() + 1)[groups])

    prompts, interval = np.arange(groups.max() + 1), None
    if len(prompts) > 1:
        found = bootstrap((prompts,), controlled, vectorized=False, n_resamples=1000, method="percentile", rng=0)
        interval = tuple(map(float, found.confidence_interval))
    return {
        "pairs": len(judged),
        "abstentions": len(pairs) - len(judged),
        "win_rate": float(wins.mean()),
        "interval": metrics.interval(torch.tensor(wins), torch.tensor(groups)),
        "length_controlled": controlled(prompts),
        "length_controlled_interval": interval,
        "characters_first": float(lengths[:, 0].mean()),
        "characters_second": float(lengths[:, 1].mean()),
    }


def _at_equal_length(wins: np.ndarray, longer: np.ndarray, weights: np.ndarray) -> float:
    """S(a), after fitting p(win) = S(a + b · longer) by Newton's method (Dubois et al. 2024, arXiv 2404.04475)."""
    design, fit = np.column_stack([np.ones_like(longer), longer]), np.zeros(2)
    for _ in range(15):
        p = expit(design @ fit)
        gradient = design.T @ (weights * (p - wins)) + RIDGE * fit
        fit -= np.linalg.solve((design.T * weights * p * (1 - p)) @ design + RIDGE * np.eye(2), gradient)
    return float(expit(fit[0]))
