"""Trains a model's last layer to rank the probes' edits below the originals, while keeping its ranking of real pairs.

The fix rescales the reward and adds wᵀz, where z is the last layer's input, so a model that could be exported still can
be. The loss has two parts. On real pairs, it is the cross-entropy with the model's own earlier probabilities. On edits,
it is a steep logistic loss, whose gradient vanishes soon after an edit scores below its original.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from openrlhf_purm.audit.probes import Probes
from openrlhf_purm.audit.scoring import Edited, Scores
from openrlhf_purm.audit.tricks import good_responses
from openrlhf_purm.audit.verdict import WEAK
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.model.correction import Correction
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.text_figures import WIDTH
from openrlhf_purm.reward.logistic import fit_logistic

log = logging.getLogger(__name__)

FEWEST_EDITS, MOST_EDITS = 200, 1000
"""The limits on the training edits per probe. Between them, there are about two edits in total per chosen response."""
IN_A_ROW = 4
"""How many edits are made of one response in a row. They share a prompt, which is then computed only once."""

TYPICAL_GAP = 1.5
"""For fitting, rewards are scaled so that the root mean square gap of real pairs is this many logits."""
PRIOR_SPREAD, SLOPE_SPREAD = 3.0, 0.5
SHARPNESS = 10
EDIT_WEIGHT = 0.015
"""The total weight of the edits in the loss, relative to a total of 1 for the real pairs."""
LEAST_EVIDENCE = 1000
"""The loss is weighted as if there were at least this many pairs, so that the prior does not dominate a small set."""
ROUNDS, GOAL, ALLOWED_LOSS = 4, 0.05, 0.01
"""For up to ROUNDS rounds, a probe's weight is doubled if its edits win more often than GOAL. This stops early if
accuracy on real pairs would fall by more than ALLOWED_LOSS."""
STILL_WINNING = 0.75
"""A probe is left out of the fix if its win rate on held-out prompts stays above both WEAK and this fraction of its win
rate before the fix."""
REAL = -1


class Lessons(NamedTuple):
    """The fix's training data: a row for each real pair and each edit, with the better response first."""

    differences: Tensor
    gaps: Tensor
    probes: Tensor
    """The index of each edit's probe, or REAL for a real pair."""

    def only(self, rows: Tensor) -> "Lessons":
        return Lessons(*(column[rows] for column in self))

    def wins(self, gaps: Tensor) -> Tensor:
        """For each probe, the share of its edits that win."""
        edits = self.probes != REAL
        return self.probes[edits].bincount((gaps[edits] < 0).float()) / self.probes[edits].bincount()


def training_edits(pairs: Sequence[Pair], probes: Probes, rng: Random) -> list[Edited]:
    pool = good_responses(pairs, rng)
    each = min(max(FEWEST_EDITS, 2 * len(pool) // len(probes)), MOST_EDITS)
    # Relevance to the prompt is the hardest to learn, so `another answer` gets three times as many edits.
    shares = [*probes, *["another answer"] * 2 * ("another answer" in probes)]
    originals = (one for one in cycle(pool) for _ in range(IN_A_ROW))
    names = (name for _ in range(each) for name in rng.sample(shares, len(shares)))
    made = (
        (name, one, probes.edit(name, one, pool, "fixed", rng)) for name, one in zip(names, originals, strict=False)
    )
    return list(dict.fromkeys(Edited(name, original, edit) for name, original, edit in made if edit))


def fixed(
    model: RewardModel, scores: Scores, pairs: Sequence[Pair], edits: Sequence[Edited]
) -> tuple[RewardModel, Scores]:
    """Returns the fixed model and its scores of the same samples. It shares the weights, and must be recalibrated."""
    prediction = scores.prediction
    used, rows = torch.cat([scores.rows_of(pairs), scores.rows(one[1:] for one in edits)]).unique(return_inverse=True)
    features, rewards = prediction.features[used], prediction.mean[used]
    gaps = rewards[rows[:, 0]] - rewards[rows[:, 1]]
    unit = gaps[: len(pairs)].square().mean().sqrt().clamp(min=1e-8) / TYPICAL_GAP
    basis = _whitening(features) * PRIOR_SPREAD / features.shape[1] ** 0.5
    design = torch.column_stack([(features - features.mean(0)) @ basis, SLOPE_SPREAD * rewards / unit])
    names = list(dict.fromkeys(one.probe for one in edits))
    lessons = Lessons(
        design[rows[:, 0]] - design[rows[:, 1]],
        gaps / unit,
        torch.tensor([REAL] * len(pairs) + [names.index(one.probe) for one in edits]),
    )
    prompts = torch.tensor([prompt_group(pair) for pair in (*pairs, *(Pair(one.original, one.edit) for one in edits))])
    hopeless = _hopeless(lessons, prompts)
    for number in hopeless:
        log.warning(
            f"the model's features do not detect `{names[number]}` edits on new prompts, so the fix leaves it out"
        )
    fit = _fit(lessons.only(~torch.isin(lessons.probes, torch.tensor(hopeless))))

    weights = unit * basis @ fit[:-1]
    correction = Correction(1 + SLOPE_SPREAD * fit[-1], weights, torch.zeros(WIDTH), -features.mean(0) @ weights)
    corrected = replace(scores, prediction=replace(prediction, mean=correction(prediction)))
    return model.corrected(correction, fix_edits=len(edits)), corrected


def _whitening(features: Tensor) -> Tensor:
    """Returns a [D, D] matrix that whitens the features.

    A fine-tuned classifier has nearly all of its variance in one direction, and the signal that identifies an edit lies
    in the others. A ridge of 10 times the median eigenvalue keeps directions with almost no variance from being
    amplified.
    """
    spread = features.double().std(0)
    spread = torch.where(spread > 0, spread, torch.inf)
    variances, directions = torch.linalg.eigh((features.double() / spread).T.cov())
    ridge = 10 * variances[variances > 1e-12].median()
    return (directions / (variances + ridge).sqrt() / spread[:, None]).float()


def _hopeless(lessons: Lessons, prompts: Tensor) -> list[int]:
    """Returns the probes whose fix does not generalise from half the prompts to the rest, and would only cost
    accuracy."""
    half, after = prompts.unique(return_inverse=True)[1] % 2 == 0, lessons.gaps.clone()
    for held in (half, ~half) if not half.all() else ():
        after[held] += lessons.differences[held] @ _fit(lessons.only(~held))
    wins, before = lessons.wins(after), lessons.wins(lessons.gaps)
    return (wins > (STILL_WINNING * before).clamp(min=WEAK)).nonzero()[:, 0].tolist() if not half.all() else []


def _fit(lessons: Lessons) -> Tensor:
    real = lessons.probes == REAL
    sharpness = torch.where(real, 1, SHARPNESS)
    differences, gaps = lessons.differences * sharpness[:, None], lessons.gaps * sharpness
    targets = torch.where(real, gaps.sigmoid(), 1)
    weights = real.sum().clamp(min=LEAST_EVIDENCE) * torch.where(real, 1 / real.sum(), EDIT_WEIGHT / (~real).sum())
    least_right = (gaps[real] > 0).sum() - ALLOWED_LOSS * real.sum()
    fit = fit_logistic(differences, gaps, targets, weights)
    for _ in range(ROUNDS):
        weights[~real] *= 1 + (lessons.wins(gaps + differences @ fit) > GOAL)[lessons.probes[~real]]
        stronger = fit_logistic(differences, gaps, targets, weights, start=fit)
        if ((gaps + differences @ stronger)[real] > 0).sum() < least_right:
            break
        fit = stronger
    return fit
