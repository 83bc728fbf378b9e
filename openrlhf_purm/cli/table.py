"""Plain tables for a terminal."""

from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def table(rows: Sequence[Sequence[Any]]) -> str:
    grid = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        grid.add_row(*(Text(_cell(value)) for value in row))  # Text, so that brackets are not read as markup.
    console = Console(width=10_000, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(map(str.rstrip, captured.get().splitlines()))


def _cell(value: Any) -> str:
    if isinstance(value, tuple):
        return " to ".join(map(_cell, value))
    if isinstance(value, str):
        return value
    return "–" if value is None else f"{value:.3f}" if isinstance(value, float) else f"{value:,}"
