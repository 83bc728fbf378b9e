"""Gives a trained model its reference population, and with it an uncertainty."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from openrlhf_purm.data.config import DataConfig
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import check_output
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training.states import PairStates, compute_states
from openrlhf_purm.uncertainty.calibration import Calibration

log = logging.getLogger(__name__)


def calibrate(name: str, config: DataConfig, out: Path, runtime: RuntimeConfig, pairs: int, overwrite: bool) -> None:
    """Calibrates an existing model. No weight changes, so neither does its ranking."""
    require(not runtime.trust_remote_code, "a checkpoint holds no code, so leave out --reward.trust_remote_code")
    next(training_pairs(config, seed=0))
    check_output(out, overwrite, "--overwrite")
    template = config.tokenizer_chat_template
    model = RewardModel.from_pretrained(name, runtime=runtime, max_len=config.max_len, chat_template=template)
    tally = Tally()
    data = tokenized(training_pairs(config, 0, tally), model.render, tally)
    log.info(tally)
    states = reference_states(model, data, pairs)
    log.info(f"the model ranks {float((states.log_probs(model).exp() > 0.5).float().mean()):.1%} of them as labelled")
    fit_calibration(model, states)
    model.save_pretrained(out, overwrite=True)
    log.info(f"saved {out}")


def reference_states(model: RewardModel, data: Any, limit: int) -> PairStates:
    """The states of at most `limit` of the pairs that were read, chosen at random."""
    original = np.flatnonzero(~data.data["augmented"].to_numpy())
    return compute_states(model, data.select(np.sort(np.random.default_rng(0).permutation(original)[:limit])))


def fit_calibration(model: RewardModel, states: PairStates) -> None:
    model.calibration = Calibration.fit(model.predict(states.states), states.pairs, states.log_probs(model).exp())


def finish(model: RewardModel, states: PairStates) -> None:
    """Ends a training: the head sees its samples once more, and is then calibrated on them."""
    with torch.no_grad():
        model.head.finish(model.standardize(states.states.to(model.device)))
    fit_calibration(model, states)
