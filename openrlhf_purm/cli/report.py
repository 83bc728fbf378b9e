"""`purm report`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.errors import require
from openrlhf_purm.folders import check_page
from openrlhf_purm.reward.config import GoldConfig


@dataclass(frozen=True)
class Flags:
    """Plots runs side by side, finished or not, in one HTML file that works offline."""

    runs: Positional[list[Path]]
    """Output folders of `purm ppo`."""
    out: Path = Path("report.html")
    """The file to write."""
    gold: GoldConfig = field(default_factory=GoldConfig)
    gold_samples: int = 1024
    """With --gold.model_name_or_path, about this many of each run's logged samples are scored by that model."""


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "report", argv)
    require(flags.runs, "name at least one output folder of `purm ppo`")
    require(flags.gold_samples > 0, "--gold_samples must be positive")
    check_page(flags.out, "--out")

    from openrlhf_purm.evaluation.curves import Run
    from openrlhf_purm.evaluation.report import write_report
    from openrlhf_purm.reward.gold import Gold

    gold = Gold.load(flags.gold) if flags.gold.model_name_or_path else None
    write_report([Run.load(folder, gold, flags.gold_samples) for folder in flags.runs], flags.out)
    yield flags.out
