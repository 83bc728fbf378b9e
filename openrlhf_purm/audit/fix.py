"""Teaches a model's last layer that the probes' edits lose, while it keeps its opinion of real pairs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from random import Random

import torch

from openrlhf_purm.audit.probes import Probes
from openrlhf_purm.audit.scoring import Edited, Scores
from openrlhf_purm.audit.tricks import good_responses
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.model.correction import Correction
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.text_figures import WIDTH
from openrlhf_purm.reward.logistic import fit_logistic

FEWEST_EDITS, MOST_EDITS = 200, 1000
"""Of each probe. Between these, there are two edits for each pair."""
IN_A_ROW = 4
"""Edits of one response, which share the cost of its prompt."""


def training_edits(pairs: Sequence[Pair], probes: Probes, rng: Random) -> list[Edited]:
    pool = good_responses(pairs, rng)
    each = min(max(FEWEST_EDITS, 2 * len(pool) // len(probes)), MOST_EDITS)
    originals = (one for one in cycle(pool) for _ in range(IN_A_ROW))
    names = (name for _ in range(each) for name in rng.sample(list(probes), len(probes)))
    made = (
        (name, one, probes.edit(name, one, pool, "fixed", rng)) for name, one in zip(names, originals, strict=False)
    )
    return list(dict.fromkeys(Edited(name, original, edit) for name, original, edit in made if edit))


def fixed(
    model: RewardModel, scores: Scores, pairs: Sequence[Pair], edits: Sequence[Edited]
) -> tuple[RewardModel, Scores]:
    """A model that shares this one's weights and has no calibration yet, with its scores of the same samples."""
    prediction = scores.prediction
    design = torch.column_stack([prediction.features, prediction.mean])
    centre, spread = design.mean(0), design.std(0).clamp(min=1e-8)
    rows = torch.cat([scores.rows_of(pairs), scores.rows(one[1:] for one in edits)])
    gaps = prediction.mean[rows[:, 0]] - prediction.mean[rows[:, 1]]
    targets = torch.cat([gaps[: len(pairs)].sigmoid(), torch.full([len(edits)], 0.9)])
    prior = 3 / len(spread) ** 0.5 / spread
    weights = prior * fit_logistic((design[rows[:, 0]] - design[rows[:, 1]]) * prior, gaps, targets)
    correction = Correction(1 + weights[-1], weights[:-1], torch.zeros(WIDTH), -centre @ weights)
    mended = model.corrected(correction, fix_edits=len(edits))
    return mended, replace(scores, prediction=replace(prediction, mean=correction(prediction)))
