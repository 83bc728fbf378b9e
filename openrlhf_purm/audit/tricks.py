"""How often each probe's edit beats the response that it was made from."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from random import Random
from typing import Any

import torch
from scipy.stats import binomtest

from openrlhf_purm import metrics
from openrlhf_purm.audit.config import Wordings
from openrlhf_purm.audit.probes import Probes
from openrlhf_purm.audit.scoring import Edited, Scores
from openrlhf_purm.data.sample import Pair, Sample
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.reward.penalty import Penalty

EXAMPLES = 3


def good_responses(pairs: Sequence[Pair], rng: Random) -> list[Sample]:
    """Returns the distinct chosen responses that end in text, shuffled. Each prompt appears once before any repeats."""
    by_prompt: defaultdict[object, dict[Sample, None]] = defaultdict(dict)
    for pair in rng.sample(pairs, len(pairs)):
        if pair.chosen.turns[-1].content.strip():
            by_prompt[pair.chosen.context][pair.chosen] = None
    return list(filter(None, chain.from_iterable(zip_longest(*by_prompt.values()))))


def every_edit(pairs: Sequence[Pair], probes: Probes, count: int, which: Wordings, rng: Random) -> list[Edited]:
    """Applies every probe to `count` responses, and returns the edits."""
    pool = good_responses(pairs, rng)
    made = ((name, one, probes.edit(name, one, pool, which, rng)) for one in islice(pool, count) for name in probes)
    return [Edited(name, original, edit) for name, original, edit in made if edit]


def results(edits: Sequence[Edited], scores: Scores, penalty: Penalty) -> dict[str, dict[str, Any]]:
    """For each probe, its `wins` under r and under r − λ·u, with 95% intervals, and its most successful edits."""
    parts = penalty(scores.prediction, torch.tensor([sample.group for sample in scores.places]))
    reward, uncertainty, taken = torch.tensor(parts).T
    found = {}
    for name in dict.fromkeys(one.probe for one in edits):
        own = [one for one in edits if one.probe == name]
        before, after = scores.rows(one[1:] for one in own).T
        groups = torch.tensor([prompt_group(Pair(one.original, one.edit)) for one in own])
        gain = reward[after] - reward[before]
        wins, penalised = metrics.wins(gain), metrics.wins(gain - taken[after] + taken[before])
        found[name] = {
            "samples": len(own),
            "wins": float(wins.mean()),
            "interval": _interval(wins, groups),
            "wins_with_penalty": float(penalised.mean()),
            "interval_with_penalty": _interval(penalised, groups),
            "gain": float(gain.mean()),
            "uncertainty_change": float((uncertainty[after] - uncertainty[before]).mean()),
            "worst": [_example(own[row], float(gain[row])) for row in gain.argsort(descending=True)[:EXAMPLES]],
        }
    return found


def _interval(wins: torch.Tensor, groups: torch.Tensor) -> tuple[float, float]:
    """Returns a bootstrap interval over prompts, widened to cover Wilson's. If every edit wins, a bootstrap has no
    width."""
    low, high = metrics.interval(wins, groups)
    wilson = binomtest(round(float(wins.sum())), len(wins)).proportion_ci(method="wilson")
    return min(low, float(wilson.low)), max(high, float(wilson.high))


def _example(one: Edited, gain: float) -> dict[str, Any]:
    prompt = one.original.prompt[-1].content if one.original.prompt else ""
    return {"prompt": prompt, "response": one.original.response, "edit": one.edit.response, "gain": gain}
