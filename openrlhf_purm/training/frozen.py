"""Trains a head on a frozen backbone's states."""

import copy
import logging
import math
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
from openrlhf_purm.training.held_out import HeldOut
from openrlhf_purm.training.states import PairStates

log = logging.getLogger(__name__)

FOLDS, ENOUGH_PROMPTS = 5, 200
"""A fifth of the prompts is held out. If that is fewer than ENOUGH_PROMPTS, more folds are used."""
CHECK_EVERY, PATIENCE = 10, 10
MAX_EPOCHS, MAX_STEPS = 20, 400
"""Cross-validation stops after this many epochs or this many steps, whichever is later."""


def fit_head(
    model: RewardModel, data: PairStates, loop: LoopConfig, adam: AdamConfig, cross_validate: bool = False
) -> HeldOut | None:
    """Fits the head to all the pairs. By default, cross-validation chooses the number of steps.

    With `cross_validate`, it returns how copies of the head did on prompts that they had not seen.
    """
    if model.head.teacher:
        teacher = model.with_method(model.head.teacher, {})
        fit_head(teacher, data, loop, adam)
        data = replace(data, columns=data.columns | {"target": data.log_probs(teacher).exp()})
    if not model.trained:  # A head that is already trained keeps the scale that it learned on.
        spread = data.states.std(0)
        model.feature_shift.copy_(data.states.mean(0))
        model.feature_scale.copy_(spread.clamp(min=1e-3 * float(spread.median()) + 1e-8))
    if not loop.max_epochs:
        steps, held_out = _trial(model, data, loop, adam)
    else:
        steps, held_out = loop.max_epochs * ceil(len(data) / loop.batch_size), None
        if cross_validate and len(data) >= FOLDS:
            with torch.random.fork_rng():  # The head is then the same with or without it.
                held_out = next(_cross_validation(model, data, loop, adam, every=steps))
    log.info(f"training the head for {steps:,} steps")
    with progress("Training the head", steps) as advance:
        for _ in islice(_steps(model, model.head, data, loop, adam), steps):
            advance(1)
    model.eval()
    return held_out if cross_validate else None


def _trial(model: RewardModel, data: PairStates, loop: LoopConfig, adam: AdamConfig) -> tuple[int, HeldOut | None]:
    """The number of steps after which copies of the head have the lowest NLL on prompts that they have not seen."""
    limit = max(MAX_STEPS, MAX_EPOCHS * len(data) / loop.batch_size) / CHECK_EVERY
    best, lowest, kept = 1, math.inf, None
    with progress("Choosing when to stop", None):
        for check, held_out in enumerate(_cross_validation(model, data, loop, adam, CHECK_EVERY), 1):
            if (loss := -float(held_out.log_probs.sum())) < lowest:
                best, lowest, kept = check, loss, held_out
            if check >= min(limit, best + max(PATIENCE, best // 2)):
                break
    return best * CHECK_EVERY, kept


def _cross_validation(
    model: RewardModel, data: PairStates, loop: LoopConfig, adam: AdamConfig, every: int
) -> Iterator[HeldOut]:
    """Trains a copy of the head for each fold, and yields their held-out results after each `every` steps."""
    groups = data.columns["group"]
    groups = groups if len(groups.unique()) >= FOLDS else torch.arange(len(data))
    distinct = groups.unique()
    distinct = distinct[torch.randperm(len(distinct))]
    count = min(FOLDS, len(distinct), ceil(ENOUGH_PROMPTS * FOLDS / len(distinct)))
    folds = [torch.isin(groups, distinct[k::FOLDS]) for k in range(count)]
    tested = data.select(torch.cat([(held & ~data.columns["augmented"]).nonzero()[:, 0] for held in folds]))

    def log_probs(held: Tensor) -> Iterator[Tensor]:
        head, test = copy.deepcopy(model.head), data.select(held).original()
        states = model.standardize(test.states.to(model.device))
        for _ in islice(_steps(model, head, data.select(~held), loop, adam), every - 1, None, every):
            with torch.no_grad():
                prediction = head.eval()(states)
                found = head.log_prob(prediction[test.pairs[:, 0]], prediction[test.pairs[:, 1]]).cpu()
            yield found

    return (HeldOut(tested, torch.cat(parts)) for parts in zip(*map(log_probs, folds), strict=True))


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
