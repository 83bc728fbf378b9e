"""`purm repair`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.folders import claim_model
from openrlhf_purm.model.config import RuntimeConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Updates a reward model with newly labelled pairs. It fits a linear correction, and does not train the
    backbone."""

    rm: Positional[str]
    """The reward model. It must have been calibrated."""
    pairs: Positional[str]
    """Labelled pairs in any supported layout, such as a filled-in `purm select` file or a run's judge_labels.jsonl.
    Separate files with commas."""
    out: Path
    """Where the repaired model goes."""
    overwrite: bool = False
    """Replace an existing reward model in --out."""
    split: str = "train"
    """The split of a hub data set."""
    data: Columns = field(default_factory=Columns)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> None:
    flags = parse(Flags, "repair", argv)
    files, tally = split_sources(flags.pairs), Tally()
    pairs = [pair for file in files for pair in read_pairs(file, flags.data, flags.split, tally, ties=True)]
    log.info(tally.reading)

    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.reward.by_hand import repair

    with claim_model(flags.out, flags.overwrite, "--overwrite", files):
        model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward)
        repair(model, pairs).save_pretrained(flags.out, overwrite=True)
    log.info(f"saved {flags.out}")
