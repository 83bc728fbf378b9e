"""`purm score`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.reward.config import PenaltyConfig, name_models

log = logging.getLogger(__name__)

CHUNK = 2048


@dataclass(frozen=True)
class Flags:
    """Prints one JSON line for each row of a file, in order, with its mean, uncertainty and reward."""

    rm: Positional[str]
    """The reward model, or several separated by commas, whose rewards are summed."""
    file: Positional[str]
    """Rows with `prompt` and `response`, or with `messages`."""
    split: str = "train"
    """The split of a hub data set."""
    penalty: PenaltyConfig = field(default_factory=PenaltyConfig)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "score", argv, "reward")
    samples = read_samples(flags.file, flags.split, tally := Tally())
    first = next(samples)

    from openrlhf_purm.chunks import chunks
    from openrlhf_purm.progress import progress
    from openrlhf_purm.reward.in_process import PenalizedReward, RewardModels

    models = RewardModels.load(name_models(split_sources(flags.rm)), flags.reward)
    if "window" in flags.penalty.options:
        log.info("--penalty.window is ignored: each row is compared with the training data, and not with earlier rows")
    options = {name: value for name, value in flags.penalty.options.items() if name != "window"}
    reward = PenalizedReward(models, **vars(replace(models.usable(flags.penalty), options=options)))
    reward.pipeline.refuse_if_it_needs_a_run()
    log.info(reward)
    rows = cut = 0
    with progress("Scoring", None):
        for chunk in chunks(chain([first], samples), CHUNK):
            for one in reward(chunk):
                line = {"mean": one.proxy_reward, "uncertainty": one.uncertainty, "reward": one.reward}
                yield json.dumps(
                    line | {name: value for name, value in one.figures().items() if name != "proxy_reward"}
                )
                rows += 1
                cut += bool(one.prompt_cut or one.response_cut)
    log.info(tally.reading)
    limit = min(model.config.max_len for model in models.values())
    log.info(f"scored {rows:,} rows, of which {cut:,} were over {limit:,} tokens and were cut")
