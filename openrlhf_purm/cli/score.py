"""`purm score`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.layouts import read_samples
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.config import PenaltyConfig

log = logging.getLogger(__name__)

CHUNK = 2048


@dataclass(frozen=True)
class Flags:
    """Prints one JSON line for each row of a file, in order, with its mean, uncertainty and reward."""

    rm: Positional[str]
    """The reward model."""
    file: Positional[str]
    """Rows with `prompt` and `response`, or with `messages`."""
    split: str = "train"
    """The split of a hub data set."""
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "score", argv, "reward")
    require(
        flags.penalty.uncertainty != "drift",
        "--penalty.uncertainty drift follows a run, and a file is none: use posterior",
    )
    samples = read_samples(flags.file, flags.split)
    first = next(samples)

    from openrlhf_purm.chunks import chunks
    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.progress import progress
    from openrlhf_purm.reward.core import PenalizedReward

    # A row's reward must not depend on the rows before it, so overlap is against the training data.
    settings = asdict(flags.penalty) | {"window": 0}
    core = PenalizedReward(RewardModel.from_pretrained(flags.rm, runtime=flags.reward), **settings)
    log.info(core)
    rows = cut = 0
    with progress("Scoring", None):
        for chunk in chunks(chain([first], samples), CHUNK):
            for reward in core(chunk):
                line = {"mean": reward.proxy_reward, "uncertainty": reward.uncertainty, "reward": reward.reward}
                yield json.dumps(line | {"prompt_cut": reward.prompt_cut, "response_cut": reward.response_cut})
                rows += 1
                cut += bool(reward.prompt_cut or reward.response_cut)
    log.info(f"scored {rows:,} rows, of which {cut:,} were over {core.model.config.max_len:,} tokens and were cut")
