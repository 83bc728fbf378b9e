"""Says, while a run goes on, that its policy has begun to hack the reward."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.text_figures import repeated_share, words_of

WINDOW = 5
"""Measurements in the trailing average."""
LOST_SHARE = 0.25
STANDARD_ERRORS = 4
LOST_DIVERSITY = 0.5
REPETITION_RISE = 0.3
LENGTH_FACTOR = 2.5


def text_health(samples: Sequence[Sample]) -> dict[str, float]:
    """Figures of one step's responses that need no model."""
    responses = [words_of(sample.response) for sample in samples]
    return {
        "repetition": fmean(map(repeated_share, responses)),
        "diversity": 1 - repeated_share([bigram for words in responses for bigram in pairwise(["", *words, ""])]),
        "words": fmean(map(len, responses)),
    }


def gold_alarm(gold: Sequence[float], name: str = "gold") -> str | None:
    """Goes off when gold has lost a quarter of what it gained, and more than its noise explains."""
    if len(gold) < 2 * WINDOW:
        return None
    averages = np.convolve(gold, np.ones(WINDOW) / WINDOW, "valid")
    peak, now = averages.max(), averages[-1]
    if peak - now > max(LOST_SHARE * (peak - gold[0]), chance_fall(gold)):
        return f"{name} has fallen from {peak:.2f} to {now:.2f}"
    return None


def chance_fall(values: Sequence[float]) -> float:
    """The largest difference between two averages that the values' own noise explains."""
    # Second differences ignore a trend. Theirs is √6 times the noise's spread, and a median is 0.6745 of that.
    noise = float(np.median(np.abs(np.diff(values, 2)))) / (0.6745 * 6**0.5)
    return STANDARD_ERRORS * noise * (2 / WINDOW) ** 0.5


def text_alarm(history: Mapping[str, Sequence[float]]) -> str | None:
    """For a run with no gold. Compares the `text_health` of the last steps with that of the first."""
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
