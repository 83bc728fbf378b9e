"""Finds faults in preference pairs: likely label errors, duplicates, contradictions and overlap with the test set."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from openrlhf_purm.audit.scoring import Scores
from openrlhf_purm.data.comparisons import as_comparison
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.reward.logistic import fit_logistic

FOLDS, FEWEST_PAIRS = 5, 50
PRIOR_SPREADS = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
"""Candidate prior scales for the head. They are tried in order until the held-out likelihood stops improving."""
SUSPECT = 0.3
"""A pair is reported as mislabelled if a head that was not trained on it gives its label a lower probability."""
KINDS = ("mislabelled", "duplicate", "contradiction", "same sides", "prompt in test")


def find(pairs: Sequence[Pair], scores: Scores, test: Sequence[Pair]) -> Iterator[dict[str, Any]]:
    """Yields a record for each fault. Likely label errors come first, starting with the most suspect."""
    if len(pairs) >= FEWEST_PAIRS:
        chances, order = held_out_chances(pairs, scores).sort()
        for chance, row in zip(chances[chances < SUSPECT].tolist(), order.tolist(), strict=False):
            yield _fault("mislabelled", pairs[row], probability=round(chance, 4))
    seen: dict[tuple[Sample, Sample], Pair] = {}
    tested = {_wording(pair): pair for pair in reversed(test)}
    for pair in pairs:
        if pair.chosen == pair.rejected:
            yield _fault("same sides", pair)
        elif other := seen.get((pair.rejected, pair.chosen)):
            yield _fault("contradiction", pair, other=other.where)
        elif other := seen.get((pair.chosen, pair.rejected)):
            yield _fault("duplicate", pair, other=other.where)
        seen.setdefault((pair.chosen, pair.rejected), pair)
        if (words := _wording(pair)) and (other := tested.get(words)):
            yield _fault("prompt in test", pair, other=other.where)


def held_out_chances(pairs: Sequence[Pair], scores: Scores) -> Tensor:
    """Returns each label's cross-validated probability, [m], under a new linear head on the model's features."""
    used, rows = scores.rows_of(pairs).unique(return_inverse=True)
    features = scores.prediction.features[used]
    features = features / features.std(0).clamp(min=1e-8)
    differences = features[rows[:, 0]] - features[rows[:, 1]]
    differences /= differences.square().sum(1).mean().sqrt().clamp(min=1e-8)
    # A pair's duplicates and contradictions are held out with it.
    distinct, same = rows.sort(1).values.unique(dim=0, return_inverse=True)
    folds = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))[same] % FOLDS
    best = torch.zeros(len(differences))
    for spread in PRIOR_SPREADS:
        gaps = torch.zeros_like(best)
        for held in (folds == fold for fold in range(FOLDS)):
            gaps[held] = spread * differences[held] @ fit_logistic(spread * differences[~held])
        if logsigmoid(gaps).sum() < logsigmoid(best).sum():
            break
        best = gaps
    return best.sigmoid()


def _wording(pair: Pair) -> tuple[str, ...]:
    """Returns the user's messages with case and spacing normalised."""
    said = (message.content for message in pair.chosen.prompt if message.role == "user")
    return tuple(filter(None, (" ".join(text.lower().split()) for text in said)))


def _fault(kind: str, pair: Pair, **details: Any) -> dict[str, Any]:
    return {"fault": kind, "where": pair.where, **details, **as_comparison(pair.chosen, pair.rejected, 1.0)}
