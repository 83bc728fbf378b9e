"""`purm export`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.errors import require
from openrlhf_purm.folders import RUN_FILE
from openrlhf_purm.model.config import Dtype, RuntimeConfig
from openrlhf_purm.ppo.checkpoints import export_policy


@dataclass(frozen=True)
class Flags:
    """Writes a reward model as a sequence classifier with no uncertainty, or a run's checkpoint as a policy."""

    rm: Positional[str]
    """The reward model, or the output folder of `purm ppo`."""
    out: Path | None = None
    """The output folder. By default it is next to the original, with -classifier or -step-N added to the name."""
    step: int | None = None
    """The step of the run's checkpoint to export. The default is the latest."""
    dtype: Dtype = "fp32"
    """The data type of an exported classifier's weights."""


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "export", argv)
    if (Path(flags.rm) / RUN_FILE).exists():
        yield export_policy(Path(flags.rm), flags.step, flags.out)
        return
    require(flags.step is None, f"--step is for a run of `purm ppo`, and {flags.rm} has no {RUN_FILE}")

    from openrlhf_purm.model.export import export
    from openrlhf_purm.model.reward_model import RewardModel

    out = flags.out or Path(f"{Path(flags.rm).resolve()}-classifier")
    export(RewardModel.from_pretrained(flags.rm, runtime=RuntimeConfig("cpu", flags.dtype)), out)
    yield out
