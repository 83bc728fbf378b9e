"""`purm best-of-n`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.cli.table import table
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.samples import as_row, read_candidates
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.config import GoldConfig, PenaltyConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stateless:
    uncertainty: str = "posterior"
    """The uncertainty u in r − λ·u: posterior, overlap, std, or one that a plugin defines. The name of a shaping is
    also accepted."""
    weight: float | None = None
    """λ for reranking. Each uncertainty has its own default."""


@dataclass(frozen=True)
class Flags:
    """Reranks each prompt's responses by r − λ·u. With a gold model, reports best-of-n gold scores for each λ
    instead."""

    rm: Positional[str]
    """The reward model."""
    file: Positional[str]
    """Rows with `prompt` and `response` or a list of `responses`; a run's samples.jsonl; or preference pairs."""
    weights: tuple[float, ...] = ()
    """The values of λ to try. By default they run from a quarter to eight times the uncertainty's default weight."""
    max_n: int | None = None
    """The largest n. Prompts with fewer responses are left out. The default is the median number of responses."""
    json: bool = False
    """Print the sweep as JSON instead of a table."""
    split: str = "train"
    """The split of a hub data set."""
    data: Columns = field(default_factory=Columns)
    penalty: Stateless = field(default_factory=Stateless)
    gold: GoldConfig = field(default_factory=GoldConfig)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "best-of-n", argv)
    gold = flags.gold.model_name_or_path
    require(gold or not flags.weights, "a sweep of --weights needs --gold.model_name_or_path")
    groups = read_candidates(flags.file, flags.split, flags.data, tally := Tally())
    log.info(tally.reading)

    from openrlhf_purm.chunks import chunks
    from openrlhf_purm.evaluation.best_of_n import sweep
    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.progress import progress
    from openrlhf_purm.reward.gold import Gold
    from openrlhf_purm.reward.in_process import PenalizedReward
    from openrlhf_purm.reward.penalty import resolve

    model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward)
    penalty: dict[str, Any] = {
        "uncertainty": flags.penalty.uncertainty,
        "weight": 1.0 if gold else flags.penalty.weight,
    }
    core = PenalizedReward(model, gold and Gold.load(flags.gold), **penalty)
    core.pipeline.refuse_if_it_needs_a_run()
    log.info(f"{core}, on {len(groups):,} prompts")
    rewards = []
    with progress("Scoring", sum(map(len, groups))) as advance:
        for chunk in chunks((sample for group in groups for sample in group), 512):
            rewards += core(chunk)
            advance(len(chunk))
    remaining = iter(rewards)
    scored = [list(islice(remaining, len(group))) for group in groups]
    if gold:
        usual = resolve(PenaltyConfig(flags.penalty.uncertainty))
        weights = flags.weights or [(usual.weight or usual.shaping_weight or 1) * 2.0**power for power in range(-2, 4)]
        result = sweep(scored, weights, flags.max_n)
        yield json.dumps(result, indent=2) if flags.json else _table(result, flags.penalty.uncertainty)
        return
    for group, found in zip(groups, scored, strict=True):
        ranked = sorted(zip(group, found, strict=True), key=lambda both: -both[1].reward)
        candidates = [
            {
                "response": as_row(sample)["response"],
                "mean": one.proxy_reward,
                "uncertainty": one.uncertainty,
                "reward": one.reward,
            }
            for sample, one in ranked
        ]
        yield json.dumps({"prompt": as_row(group[0])["prompt"], "ranked": candidates}, ensure_ascii=False)


def _table(result: dict[str, Any], uncertainty: str) -> str:
    rows = [["n", *result["n"], "last, against λ = 0"], ["KL", *result["kl"], ""]]
    rows += [[f"λ = {one['weight']:g}", *one["gold"], one["gain"]] for one in result["weights"]]
    best = f"--penalty.uncertainty {uncertainty} --penalty.weight {result['best_weight']:g}"
    return f"Gold of the best of n, over {result['prompts']:,} prompts\n{table(rows)}\nBest: {best}"
