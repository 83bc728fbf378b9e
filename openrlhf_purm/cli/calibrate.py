"""`purm calibrate`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.config import DataConfig, Reading
from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require
from openrlhf_purm.folders import claim_model
from openrlhf_purm.model.config import RuntimeConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    """Calibrates an existing reward model so that it reports an uncertainty. Its weights and ranking do not change."""

    rm: Positional[str]
    """The reward model: a sequence classifier, or a checkpoint from OpenRLHF, the PURM or BNRM authors' code, or `purm
    train`."""
    pairs: Positional[str]
    """Pairs like those that the model was trained on: files or hub data sets, separated by commas."""
    out: Path
    """Where the calibrated model goes."""
    overwrite: bool = False
    """Replace an existing reward model in --out."""
    calibration_pairs: int = 20_000
    """The most pairs to run the model on."""
    data: Reading = field(default_factory=Reading)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> None:
    flags = parse(Flags, "calibrate", argv)
    require(
        not flags.reward.trust_remote_code,
        "a calibrated checkpoint cannot include custom model code, so leave out --reward.trust_remote_code",
    )
    source = PairSource.for_training(DataConfig(dataset=flags.pairs, **vars(flags.data)), seed=0)
    next(source.read(Tally()))

    from openrlhf_purm.model.reward_model import RewardModel
    from openrlhf_purm.training.calibrate import calibrate_on

    with claim_model(flags.out, flags.overwrite, "--overwrite", source.names):
        limit, template = flags.data.max_len, flags.data.tokenizer_chat_template
        model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward, max_len=limit, chat_template=template)
        calibrate_on(model, source, flags.calibration_pairs)
        model.save_pretrained(flags.out, overwrite=True)
    log.info(f"saved {flags.out}")
