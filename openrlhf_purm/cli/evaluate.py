"""`purm eval`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from tyro.conf import Positional

from openrlhf_purm.cli.flags import parse
from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.errors import require
from openrlhf_purm.model.config import RuntimeConfig


@dataclass(frozen=True)
class Flags:
    """Measures a reward model on each file of held-out pairs."""

    rm: Positional[str]
    """The reward model."""
    files: Positional[list[str]]
    """Files or hub data sets of pairs."""
    json: bool = False
    """Print one JSON object, keyed by file, instead of a table."""
    split: str = "test"
    """The split of a hub data set."""
    data: Columns = field(default_factory=Columns)
    reward: RuntimeConfig = field(default_factory=RuntimeConfig)


def main(argv: list[str]) -> Iterator[object]:
    flags = parse(Flags, "eval", argv)
    require(flags.files, "name at least one file of pairs")
    for file in flags.files:
        next(read_pairs(file, flags.data, flags.split))

    from openrlhf_purm.evaluation.pairs import evaluate
    from openrlhf_purm.model.reward_model import RewardModel

    model = RewardModel.from_pretrained(flags.rm, runtime=flags.reward)
    results = {file: evaluate(model, read_pairs(file, flags.data, flags.split)) for file in flags.files}
    yield json.dumps(results, indent=2) if flags.json else _table(results)


def _table(results: dict[str, dict[str, float]]) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    names = list(next(iter(results.values())))
    table = Table(Column("file", overflow="fold"), *(Column(name, justify="right") for name in names), box=None)
    for file, figures in results.items():
        table.add_row(
            file, *(f"{value:.3f}" if isinstance(value, float) else f"{value:,}" for value in figures.values())
        )
    console = Console(markup=False, emoji=False, width=10_000, color_system=None)
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip()
