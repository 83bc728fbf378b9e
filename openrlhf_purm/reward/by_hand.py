"""Selects pairs to label and repairs a model outside a PPO run, for `purm select` and `purm repair`."""

import logging
from collections.abc import Sequence

import torch

from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.score import as_prediction
from openrlhf_purm.progress import progress
from openrlhf_purm.reward.repair import Repair

log = logging.getLogger(__name__)


def select(model: RewardModel, samples: Sequence[Sample], count: int) -> list[tuple[Sample, Sample]]:
    learner, samples = Repair(model.calibration), list(dict.fromkeys(samples))
    return [(samples[one], samples[other]) for one, other in learner.choose(predict(model, samples), samples, count)]


def repair(model: RewardModel, pairs: Sequence[Pair]) -> RewardModel:
    """Returns a model that shares this one's weights, with a correction fitted to the labelled pairs."""
    learner, samples = Repair(model.calibration), [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    prediction = predict(model, samples)
    learner.learn(prediction, samples, [pair.target for pair in pairs])
    decided = torch.tensor([pair.target == 1 for pair in pairs])
    before, after = (
        int((rewards[0::2] > rewards[1::2])[decided].sum())
        for rewards in (prediction.mean, prediction.mean + learner(prediction, samples))
    )
    log.info(
        f"of the {int(decided.sum()):,} pairs with a winner, the model got {before:,} right, and now gets {after:,}"
    )
    return learner.applied_to(model)


def predict(model: RewardModel, samples: Sequence[Sample]) -> Prediction:
    with progress("Scoring", len(samples)) as advance:
        return as_prediction(model.score(samples, progress=advance))
