"""`purm score`."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.samples import read_samples
from openrlhf_purm.data.tally import Tally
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
    samples = read_samples(flags.file, flags.split, tally := Tally())
    first = next(samples)

    from openrlhf_purm.chunks import chunks
    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.progress import progress
    from openrlhf_purm.reward.penalty import Penalty

    model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward)
    penalty = None
    if model.calibration or flags.penalty.uncertainty or flags.penalty.weight:
        # A row's reward must not depend on the rows before it, so overlap is against the training data.
        penalty = Penalty(model.calibration, replace(flags.penalty, window=0))
    log.info(f"method {model.config.method}, {penalty or 'raw units, and no uncertainty until it is calibrated'}")
    rows = cut = 0
    with progress("Scoring", None):
        for chunk in chunks(chain([first], samples), CHUNK):
            scores = model.score(chunk)
            for score, reward in zip(scores, penalty(scores) if penalty else [None] * len(scores), strict=True):
                line = {"mean": score.mean, "uncertainty": None, "reward": score.mean}
                if reward:
                    line = {"mean": reward.proxy_reward, "uncertainty": reward.uncertainty, "reward": reward.reward}
                yield json.dumps(line | {"prompt_cut": score.prompt_cut, "response_cut": score.response_cut})
                rows += 1
                cut += bool(score.prompt_cut or score.response_cut)
    log.info(tally.reading)
    log.info(f"scored {rows:,} rows, of which {cut:,} were over {model.config.max_len:,} tokens and were cut")
