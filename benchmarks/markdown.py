"""How the benchmarks print their tables."""

from collections.abc import Iterable


def markdown(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    header = list(header)
    lines = [header, ["---"] * len(header), *rows]
    cells = ([f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines)
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)
