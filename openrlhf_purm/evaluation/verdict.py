"""Summarises a reward model's accuracy in words, with a warning if it does not beat simple baselines."""

import logging
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)


def verdict(figures: Mapping[str, Any]) -> str:
    low, high = figures["interval"]
    found = (
        f"accuracy on {figures['pairs']:,} pairs: {figures['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}). "
        f"Chance gives 50%, and choosing the longer response {figures['longer_wins']:.1%}"
    )
    return f"{found}. {doubt}" if (doubt := _doubt(figures)) else found


def announce(figures: Mapping[str, Any] | None) -> None:
    """Logs the held-out accuracy at the end of training, as a warning if it is poor or was not measured."""
    if figures:
        log.log(logging.WARNING if _doubt(figures) else logging.INFO, f"held-out {verdict(figures)}")
    else:
        log.warning("no pairs were held out, so nothing shows that the model has learned. Give it --eval.dataset")


def _doubt(figures: Mapping[str, Any]) -> str | None:
    if figures["interval"][0] <= 0.5:
        return "The model is not clearly better than chance: check the labels with `purm data`, or use more pairs"
    if figures["lead_over_longer"][0] <= 0:
        return "The model is not clearly better than choosing the longer response, so a policy may only learn to pad"
    return None
