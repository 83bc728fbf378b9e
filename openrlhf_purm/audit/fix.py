"""Teaches a model's last layer that the probes' edits lose, while it keeps its opinion of real pairs.

It adds wᵀz to the reward and rescales it, so a model that could be exported still can be. The loss has two parts: on
real pairs, the cross-entropy with the model's own earlier probabilities, and on edits, a sharp logistic loss that
stops pushing once an edit has lost.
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
"""Of each probe. Between these limits, there are two edits for each pair."""
IN_A_ROW = 4
"""Edits of one response, which share the cost of its prompt."""

TYPICAL_GAP = 1.5
"""Rewards are scaled so that real pairs differ by about this many logits, whatever the model's own units."""
PRIOR_SPREAD, SLOPE_SPREAD = 3.0, 0.5
SHARPNESS = 10
EDIT_WEIGHT = 0.015
"""Of all the edits together, where all the real pairs weigh 1."""
LEAST_EVIDENCE = 1000
"""Fewer pairs than this count as this many against the prior."""
ROUNDS, GOAL, ALLOWED_LOSS = 4, 0.05, 0.01
"""In each round, a probe whose edits win more than the goal gets twice the weight, until accuracy would suffer."""
STILL_WINNING = 0.75
"""A probe is not learned if, on new prompts, its edits keep this share of their wins."""
REAL = -1


class Lessons(NamedTuple):
    """A row for each real pair and each edit, with the better side first."""

    differences: Tensor
    gaps: Tensor
    probes: Tensor
    """A number for an edit's probe, and REAL for a pair."""

    def only(self, rows: Tensor) -> "Lessons":
        return Lessons(*(column[rows] for column in self))

    def wins(self, gaps: Tensor) -> Tensor:
        """For each probe, the share of its edits that win."""
        edits = self.probes != REAL
        return self.probes[edits].bincount((gaps[edits] < 0).float()) / self.probes[edits].bincount()


def training_edits(pairs: Sequence[Pair], probes: Probes, rng: Random) -> list[Edited]:
    pool = good_responses(pairs, rng)
    each = min(max(FEWEST_EDITS, 2 * len(pool) // len(probes)), MOST_EDITS)
    # Whether an answer suits its question is the hardest to learn, so it gets three shares.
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
    """A model that shares this one's weights and must be calibrated again, with its scores of the same samples."""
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
        log.warning(f"the model's features cannot tell `{names[number]}` on new prompts, so the fix leaves it out")
    fit = _fit(lessons.only(~torch.isin(lessons.probes, torch.tensor(hopeless))))

    weights = unit * basis @ fit[:-1]
    correction = Correction(1 + SLOPE_SPREAD * fit[-1], weights, torch.zeros(WIDTH), -features.mean(0) @ weights)
    corrected = replace(scores, prediction=replace(prediction, mean=correction(prediction)))
    return model.corrected(correction, fix_edits=len(edits)), corrected


def _whitening(features: Tensor) -> Tensor:
    """[D, D] It gives the features equal variance in every direction, except in those that hold almost none.

    A fine-tuned classifier keeps nearly all of its variance in one direction, and what tells an edit lies in the rest.
    """
    spread = features.double().std(0)
    spread = torch.where(spread > 0, spread, torch.inf)
    variances, directions = torch.linalg.eigh((features.double() / spread).T.cov())
    ridge = 10 * variances[variances > 1e-12].median()
    return (directions / (variances + ridge).sqrt() / spread[:, None]).float()


def _hopeless(lessons: Lessons, prompts: Tensor) -> list[int]:
    """The probes that a fit on half of the prompts hardly mends on the other half. They would only cost accuracy."""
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
