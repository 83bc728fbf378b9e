"""`purm export`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.model.config import Dtype, RuntimeConfig


@dataclass(frozen=True)
class Flags:
    """Writes a reward model as a plain sequence classifier, without its uncertainty."""

    rm: Positional[str]
    """The reward model."""
    out: Path | None = None
    """Where the classifier goes: by default beside the model, with -classifier after its name."""
    dtype: Dtype = "fp32"
    """The type of its weights."""


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "export", argv)

    from openrlhf_purm.model.export import export
    from openrlhf_purm.model.reward_model import RewardModel

    out = flags.out or Path(f"{Path(flags.rm).resolve()}-classifier")
    export(RewardModel.from_pretrained(flags.rm, runtime=RuntimeConfig("cpu", flags.dtype)), out)
    yield out
