"""`purm calibrate`."""

from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.config import DataConfig, Reading
from openrlhf_purm.model.config import RuntimeConfig


@dataclass(frozen=True)
class Flags:
    """Gives an existing reward model an uncertainty. Nothing is trained, and its ranking stays the same."""

    rm: Positional[str]
    """A sequence classifier, an OpenRLHF checkpoint, the PURM or BNRM authors' format, or ours."""
    pairs: Positional[str]
    """Pairs like those that it was trained on: files or hub data sets, separated by commas."""
    out: Path
    """Where the calibrated model goes."""
    overwrite: bool = False
    """Replace a reward model there."""
    calibration_pairs: int = 20_000
    """The most pairs to run the model on."""
    data: Reading = field(default_factory=Reading)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> None:
    flags = parse(Flags, "calibrate", argv)

    from openrlhf_purm.training.calibrate import calibrate

    data = DataConfig(dataset=flags.pairs, **vars(flags.data))
    calibrate(flags.rm, data, flags.out, flags.reward, flags.calibration_pairs, flags.overwrite)
