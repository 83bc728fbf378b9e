"""CSV and TSV, as people and spreadsheets save them."""

import ast
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any

from openrlhf_purm.data.sample import MAX_CHARACTERS
from openrlhf_purm.errors import UserError

_SEPARATORS = ",;\t|"
_COLUMN = re.compile(
    r"(prompt|question|instruction|input|chosen|rejected|response|output|completion|conv|messages|label|winner)"
    r"\w*( \w+)?",
    re.IGNORECASE,
)


def read_table(source: str, lines: Iterator[str], column: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(2 * MAX_CHARACTERS)
    opening = list(islice(lines, 20))
    if not opening:
        return
    # The header is the line, and its separator the one, that gives `column`, more familiar names, or more names.
    start, separator = max(
        product(range(len(opening)), _SEPARATORS), key=lambda way: _likeness(opening[way[0]], way[1], column)
    )
    spaced = separator + " " in opening[start]
    reader = csv.reader(chain(opening[start:], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    line = start + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = [name.lower() for name in header if name]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise UserError(f"{source}, line {line}: the column `{repeated.pop()}` appears twice")
        width = max(place for place, name in enumerate(["", *header]) if name or not place)
        line = start + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise UserError(
                        f"{source}, line {line}: the row has {len(cells)} cells, and the header has {width}"
                    )
                yield f"line {line}", {name: _value(cell) for name, cell in zip(header, cells, strict=False) if name}
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{source}, line {line}: broken CSV ({error})") from None


def _likeness(line: str, separator: str, column: str | None) -> tuple[bool, int, int]:
    cells = [cell.strip().strip('"') for cell in line.split(separator)]
    wanted = column is not None and column.lower() in map(str.lower, cells)
    if sum(map(bool, cells)) < 2 and "messages" not in cells:
        return wanted, 0, sum(map(bool, cells))
    familiar = sum(bool(_COLUMN.fullmatch(cell)) for cell in cells)
    return wanted, familiar, sum(bool(re.fullmatch(r"[\w.-]+", cell)) for cell in cells)


def _value(cell: str) -> Any:
    """A cell is text, unless it holds messages: as JSON, or as pandas writes them."""
    if not re.match(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""", cell):
        return cell
    with suppress(ValueError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError):
        # An array is written with no commas between its messages.
        return ast.literal_eval(re.sub(r"\}\s+(?=\{'(role|content|from|value)': )", "}, ", cell.strip()))
    if cell.lstrip().startswith("["):
        raise csv.Error("a cell starts like a list of messages, and is not one")
    return cell
