"""`purm report`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.errors import require
from openrlhf_purm.folders import check_file


@dataclass(frozen=True)
class Flags:
    """Plots runs side by side, finished or not, in one HTML file that works offline."""

    runs: Positional[list[Path]]
    """Output folders of `purm ppo`."""
    out: Path = Path("report.html")
    """The file to write."""


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "report", argv)
    require(flags.runs, "name at least one output folder of `purm ppo`")
    check_file(flags.out)
    require(
        flags.out.suffix.lower() in (".html", ".htm") or not flags.out.is_file(),
        f"{flags.out} exists and is not a web page, so it is not replaced. Choose another --out",
    )

    from openrlhf_purm.evaluation.curves import Run
    from openrlhf_purm.evaluation.report import write_report

    write_report([Run.load(folder) for folder in flags.runs], flags.out)
    yield flags.out
