"""Runs a whole audit (probes, data faults and any fix), passing each sample through the backbone only once."""

import logging
from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

import torch

from openrlhf_purm import metrics
from openrlhf_purm.audit import faults, fix, tricks
from openrlhf_purm.audit.config import AuditConfig
from openrlhf_purm.audit.probes import Probes
from openrlhf_purm.audit.scoring import Edited, Scores
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.errors import require
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.penalty import Penalty

log = logging.getLogger(__name__)


class Audit(NamedTuple):
    figures: dict[str, Any]
    faults: list[dict[str, Any]]
    fixed: RewardModel | None


def audit(
    model: RewardModel,
    pairs: Sequence[Pair],
    test: Sequence[Pair],
    probes: Probes,
    penalty: PenaltyConfig,
    config: AuditConfig,
    label_backbone: RewardModel | None = None,
) -> Audit:
    """Audits the model by editing the responses in `test`, or in `pairs` if `test` is empty.

    A fix trains on `pairs`, less the prompts that are audited: those in `test`, or else some that are held out.
    """
    rng = Random(config.seed)
    taught, audited = _split(pairs, test, config.samples, rng) if config.fix else ([], test or pairs)
    wordings = config.wordings or ("kept-out" if config.fix else "all")
    edits = tricks.every_edit(audited, probes, config.samples, wordings, rng)
    require(edits, "no probe changed any of the chosen responses")
    lessons = fix.training_edits(taught, probes, rng) if config.fix else []
    scores = Scores.of(model, [*pairs, *test], [*edits, *lessons])

    def measure(model: RewardModel, scores: Scores) -> dict[str, Any]:
        return _measure(scores, audited, edits, Penalty(model.calibration or scores.calibration(model, pairs), penalty))

    features = Scores.of(label_backbone, pairs, ()) if label_backbone else scores
    found = list(faults.find(pairs, features, test))
    counts = Counter(fault["fault"] for fault in found)
    figures = {"pairs": len(pairs), "wordings": wordings, "penalty": str(penalty), **measure(model, scores)}
    figures["faults"] = {kind: counts[kind] for kind in faults.KINDS}
    if not config.fix:
        return Audit(figures, found, None)
    fixed, corrected = fix.fixed(model, scores, taught, lessons)
    fixed.calibration = corrected.calibration(fixed, pairs)
    return Audit(figures | {"fixed": measure(fixed, corrected)}, found, fixed)


def _split(pairs: Sequence[Pair], test: Sequence[Pair], samples: int, rng: Random) -> tuple[list[Pair], list[Pair]]:
    """Returns the pairs for the fix and those for the audit. They share no prompt.

    Without `test`, the audit gets up to a fifth of the prompts.
    """
    if test:
        tested = set(map(prompt_group, test))
        taught = [pair for pair in pairs if prompt_group(pair) not in tested]
        require(taught, "every prompt is also in --test, so --fix has none to train on. Leave out --test")
        return taught, list(test)
    groups = list(map(prompt_group, pairs))
    distinct = list(dict.fromkeys(groups))
    require(
        len(distinct) > 1, "--fix needs pairs with several prompts, so that it can be tested on one that it did not see"
    )
    held = set(rng.sample(distinct, min(samples, max(1, len(distinct) // 5))))
    taught, audited = (
        [pair for pair, one in zip(pairs, groups, strict=True) if (one in held) == side] for side in (0, 1)
    )
    return taught, audited


def _measure(scores: Scores, pairs: Sequence[Pair], edits: Sequence[Edited], penalty: Penalty) -> dict[str, Any]:
    penalty.refuse_if_it_needs_a_run()
    chosen, rejected = scores.prediction.mean[scores.rows_of(pairs).T]
    correct, groups = metrics.wins(chosen - rejected), torch.tensor(list(map(prompt_group, pairs)))
    return {
        "accuracy": float(correct.mean()),
        "accuracy_interval": metrics.interval(correct, groups),
        "probes": tricks.results(edits, scores, penalty),
    }
