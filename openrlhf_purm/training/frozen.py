"""Trains a head on a frozen backbone's states."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import ceil

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Labels, Method
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.progress import progress
from openrlhf_purm.training.config import AdamConfig, LoopConfig
from openrlhf_purm.training.states import PairStates

log = logging.getLogger(__name__)

FOLDS, ENOUGH_PROMPTS = 5, 200
"""A fifth of the prompts is held out. Where that is too few to judge by, other fifths take turns."""
CHECK_EVERY, PATIENCE = 10, 10
MAX_EPOCHS, MAX_STEPS = 20, 400
"""A trial ends at the later of the two."""


def fit_head(model: RewardModel, data: PairStates, loop: LoopConfig, adam: AdamConfig) -> None:
    """Fits the head to all the pairs. Unless the epochs are given, a trial on held-out prompts finds how long for."""
    if model.head.teacher:
        teacher = model.with_method(model.head.teacher, {})
        fit_head(teacher, data, loop, adam)
        data = replace(data, columns=data.columns | {"target": data.log_probs(teacher).exp()})
    if not model.trained:  # A head that is already trained keeps the scale that it learned on.
        spread = data.states.std(0)
        model.feature_shift.copy_(data.states.mean(0))
        model.feature_scale.copy_(spread.clamp(min=1e-3 * float(spread.median()) + 1e-8))
    steps = loop.max_epochs * ceil(len(data) / loop.batch_size) if loop.max_epochs else _trial(model, data, loop, adam)
    log.info(f"training the head for {steps:,} steps")
    with progress("Training the head", steps) as advance:
        for _ in islice(_steps(model, model.head, data, loop, adam), steps):
            advance(1)
    model.eval()


def _trial(model: RewardModel, data: PairStates, loop: LoopConfig, adam: AdamConfig) -> int:
    """The number of steps after which copies of the head have the lowest NLL on prompts that they have not seen."""
    groups = data.columns["group"]
    groups = groups if len(groups.unique()) >= FOLDS else torch.arange(len(data))
    distinct = groups.unique()
    distinct = distinct[torch.randperm(len(distinct))]
    folds = min(FOLDS, len(distinct), ceil(ENOUGH_PROMPTS * FOLDS / len(distinct)))
    trials = [_held_out_nll(model, data, torch.isin(groups, distinct[k::FOLDS]), loop, adam) for k in range(folds)]
    limit = max(MAX_STEPS, MAX_EPOCHS * len(data) / loop.batch_size) / CHECK_EVERY
    losses: list[float] = []
    with progress("Choosing when to stop", None):
        for nlls in zip(*trials, strict=True):
            losses.append(sum(nlls))
            best = losses.index(min(losses)) + 1
            if len(losses) >= min(limit, best + max(PATIENCE, best // 2)):
                break
    return best * CHECK_EVERY


def _held_out_nll(
    model: RewardModel, data: PairStates, held: Tensor, loop: LoopConfig, adam: AdamConfig
) -> Iterator[float]:
    head, test = copy.deepcopy(model.head), data.select(held).original()
    states = model.standardize(test.states.to(model.device))
    for _ in islice(_steps(model, head, data.select(~held), loop, adam), CHECK_EVERY - 1, None, CHECK_EVERY):
        with torch.no_grad():
            prediction = head.eval()(states)
            nll = -head.log_prob(prediction[test.pairs[:, 0]], prediction[test.pairs[:, 1]]).sum()
        yield float(nll)


def _steps(model: RewardModel, head: Method, data: PairStates, loop: LoopConfig, adam: AdamConfig) -> Iterator[None]:
    """Takes one optimizer step each time it is advanced."""
    lr = adam.lr or head.frozen_lr
    optimizer = torch.optim.AdamW(head.parameters(), lr, adam.betas, adam.eps, adam.weight_decay, fused=True)
    while True:
        for index in torch.randperm(len(data)).split(loop.batch_size):
            rows = data.pairs[index]
            columns = data.columns["target"][index], data.columns["margin"][index], data.lengths[rows], index
            labels = Labels(*(column.to(model.device) for column in columns))
            head.train().objective(model.standardize(data.states[rows].to(model.device)), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield
