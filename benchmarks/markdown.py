"""How the benchmarks print their tables."""

from collections.abc import Iterable
from statistics import fmean, stdev

from scipy.stats import t


def markdown(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    cells = ([f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines)
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def interval(values: Iterable[float], style: str = ".2f") -> str:
    """The mean, with a 95% t-interval."""
    found = list(values)
    return f"{fmean(found):{style}} ± {t.ppf(0.975, len(found) - 1) * stdev(found) / len(found) ** 0.5:.2f}"


def print_table(title: str, header: list[str], rows: Iterable[list[object]]) -> None:
    """Prints each row as soon as it is known, so that an interrupted benchmark keeps what it has measured."""
    print(markdown(title, header, []), end="", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()
