"""`purm select`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.comparisons import as_comparison
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import as_samples, read_candidates
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.run_log import RunLog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Prints the pairs that are most worth labelling. Fill in each `winner` with a, b or tie, for `purm repair`."""

    rm: Positional[str]
    """The reward model."""
    source: Positional[str]
    """A file with several responses to each prompt, or the output folder of `purm ppo`."""
    count: int = 100
    """How many pairs to print."""
    max_samples: int = 8192
    """If the source is a run, read about this many samples in total, from evenly spaced steps."""
    split: str = "train"
    """The split of a hub data set."""
    data: Columns = field(default_factory=Columns)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "select", argv)
    require(flags.count > 0 and flags.max_samples > 0, "--count and --max_samples must be positive")
    samples = _read(flags)

    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.reward.by_hand import select

    pairs = select(RewardModel.from_pretrained(flags.rm, runtime=flags.reward), samples, flags.count)
    require(pairs, f"no prompt in {flags.source} has two different responses")
    if len(pairs) < flags.count:
        log.warning(f"{flags.source} has only {len(pairs):,} pairs")
    for pair in pairs:
        yield json.dumps(as_comparison(*pair), ensure_ascii=False)


def _read(flags: Flags) -> list[Sample]:
    if (run := RunLog(flags.source)).run.exists() and Path(flags.source).is_dir():
        every = 1 + (sum(1 for _ in run.samples) - 1) // flags.max_samples
        require(every, f"{flags.source} has not finished a step yet")
        return as_samples([line for line in run.samples if (line["step"] - 1) % every == 0])
    groups = read_candidates(flags.source, flags.split, flags.data, tally := Tally())
    log.info(tally.reading)
    return list(chain.from_iterable(groups))
