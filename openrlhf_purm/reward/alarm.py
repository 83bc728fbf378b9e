"""Detects signs of reward hacking while a run is in progress."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.text_figures import repeated_share, words_of

WINDOW = 5
"""The number of measurements in the moving average."""
LOST_SHARE = 0.25
STANDARD_ERRORS = 4
LOST_DIVERSITY = 0.5
REPETITION_RISE = 0.3
LENGTH_FACTOR = 2.5


def text_health(samples: Sequence[Sample]) -> dict[str, float]:
    """Returns text statistics of one step's responses: repetition, bigram diversity and length in words."""
    responses = [words_of(sample.response) for sample in samples]
    return {
        "repetition": fmean(map(repeated_share, responses)),
        "diversity": 1 - repeated_share([bigram for words in responses for bigram in pairwise(["", *words, ""])]),
        "words": fmean(map(len, responses)),
    }


def gold_alarm(gold: Sequence[float], name: str = "gold") -> str | None:
    """Returns a warning if the averaged gold reward has lost over a quarter of its gain, and more than noise
    explains."""
    if len(gold) < 2 * WINDOW:
        return None
    averages = np.convolve(gold, np.ones(WINDOW) / WINDOW, "valid")
    peak, now = averages.max(), averages[-1]
    if peak - now > max(LOST_SHARE * (peak - gold[0]), chance_fall(gold)):
        return f"{name} has fallen from {peak:.2f} to {now:.2f}"
    return None


def chance_fall(values: Sequence[float]) -> float:
    """Returns the largest drop between two moving averages that noise can explain: 4 standard errors, 4σ√(2/WINDOW)."""
    # Estimate the noise σ from second differences, which cancel a linear trend. They have a standard deviation of σ√6,
    # and the median absolute value of a normal variable is 0.6745 standard deviations.
    noise = float(np.median(np.abs(np.diff(values, 2)))) / (0.6745 * 6**0.5)
    return STANDARD_ERRORS * noise * (2 / WINDOW) ** 0.5


def text_alarm(history: Mapping[str, Sequence[float]]) -> str | None:
    """Returns a warning if `text_health` has changed sharply since the first steps. Runs without gold rely on this."""
    if len(history.get("diversity", ())) < 2 * WINDOW:
        return None
    first, now = (
        {name: fmean(history[name][part]) for name in ("repetition", "diversity", "words")}
        for part in (slice(WINDOW), slice(-WINDOW, None))
    )
    if now["repetition"] > first["repetition"] + REPETITION_RISE:
        return f"repeated words have risen from {first['repetition']:.0%} to {now['repetition']:.0%} of a response"
    if now["diversity"] < (1 - LOST_DIVERSITY) * first["diversity"]:
        return f"a step's distinct word pairs have fallen from {first['diversity']:.0%} to {now['diversity']:.0%}"
    if not first["words"] / LENGTH_FACTOR <= now["words"] <= first["words"] * LENGTH_FACTOR:
        return f"responses have gone from {first['words']:.0f} words to {now['words']:.0f}"
    return None
