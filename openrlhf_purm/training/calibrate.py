"""Calibration: computes the statistics of the training samples that a reward's scale and uncertainty come from."""

import logging
from typing import Any

import numpy as np
import torch

from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.model.card import public_name
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training.states import PairStates, compute_states
from openrlhf_purm.uncertainty.calibration import Calibration

log = logging.getLogger(__name__)


def calibrate_on(model: RewardModel, source: PairSource, most_pairs: int) -> None:
    """Calibrates an existing model. No weight changes, so neither does its ranking."""
    tally = Tally()
    data = tokenized(source.read(tally), model.render, tally)
    log.info(tally)
    states = reference_states(model, data, most_pairs)
    fit_calibration(model, states)
    record_data(model, states, "Calibrated on", source, len(states))
    log.info(f"the model ranks {model.facts['accuracy']:.1%} of them as labelled")


def record_data(model: RewardModel, states: PairStates, use: str, source: PairSource, pairs: int) -> None:
    """Records the data, and the accuracy on it, for the model's card."""
    accuracy = float((states.log_probs(model).exp() > 0.5).float().mean())
    data = {"use_of_data": use, "data": list(map(public_name, source.names)), "pairs": pairs, "accuracy": accuracy}
    model.facts = model.facts | data


def reference_states(model: RewardModel, data: Any, limit: int) -> PairStates:
    """The states of at most `limit` of the pairs that were read, chosen at random."""
    original = np.flatnonzero(~data.with_format("numpy")["augmented"][:])
    return compute_states(model, data.select(np.sort(np.random.default_rng(0).permutation(original)[:limit])))


def fit_calibration(model: RewardModel, states: PairStates) -> None:
    model.calibration = Calibration.fit(model.predict(states.states), states.pairs, states.log_probs(model).exp())


def finish(model: RewardModel, states: PairStates) -> None:
    """Lets the head compute any final statistics from the training samples, and then calibrates the model on them."""
    with torch.no_grad():
        model.head.finish(model.standardize(states.states.to(model.device)))
    fit_calibration(model, states)
