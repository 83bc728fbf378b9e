"""Reads CSV and TSV files, allowing for the quirks of spreadsheets and scripts."""

import ast
import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from openrlhf_purm.data.messages import parsed
from openrlhf_purm.data.sample import MAX_CHARACTERS
from openrlhf_purm.errors import UserError, require

_SEPARATORS = ",;\t|"
_COLUMN = re.compile(
    r"(prompt|question|instruction|input|chosen|rejected|response|output|completion|conv|messages|label|winner)"
    r"\w*( \w+)?",
    re.IGNORECASE,
)
_LONE_COLUMNS = ("prompt", "question", "instruction", "input", "query", "problem")
_QUOTING = "Put a cell that starts with a quote in quotes and double those inside it, or save the file as JSON Lines"
_MESSAGE_FIELD = "(role|content|from|value|tool_calls|reasoning_content)"


def read_table(source: str, lines: Iterator[str], column: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    csv.field_size_limit(2 * MAX_CHARACTERS)
    opening = list(islice(lines, 20))
    if not opening:
        return
    start, separator = _find_header(opening, "\t" if ".tsv" in source.lower() else ",", column)
    records = _records(source, chain(opening[start:], lines), start + 1, separator, separator + " " in opening[start])
    line, cells = next(records)
    header = [name.strip() for name in cells]
    names = [name.lower() for name in header if name]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UserError(f"{source}, line {line}: the column `{repeated.pop()}` appears twice")
    width = max(place for place, name in enumerate(["", *header]) if name or not place)
    for line, cells in records:
        if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise UserError(f"{source}, line {line}: the row has {len(cells)} cells, and the header has {width}")
            try:
                yield f"line {line}", {name: _value(cell) for name, cell in zip(header, cells, strict=False) if name}
            except csv.Error as error:
                raise UserError(f"{source}, line {line}: {error}") from None


def _find_header(opening: list[str], usual: str, column: str | None) -> tuple[int, str]:
    """Returns the header's line index and the separator.

    The best candidate contains `column`, then has familiar column names, then has the most names. Of equally good
    lines, the first is chosen.
    """
    ways = []
    for separator in dict.fromkeys(usual + _SEPARATORS):
        reader, start = csv.reader(opening, delimiter=separator), 0
        with suppress(csv.Error):
            for cells in reader:  # Parse by record, so that a line inside a quoted cell is never taken as the header.
                ways.append((_likeness([cell.strip().strip('"') for cell in cells], column), -start, separator))
                start = reader.line_num
    _, start, separator = max(ways, key=lambda way: way[:2], default=((), 0, usual))
    return -start, separator


def _likeness(cells: list[str], column: str | None) -> tuple[bool, int, int]:
    wanted = column is not None and column.lower() in map(str.lower, cells)
    if sum(map(bool, cells)) < 2 and "messages" not in cells:
        return wanted, int(any(cell.lower() in _LONE_COLUMNS for cell in cells)), sum(map(bool, cells))
    familiar = sum(bool(_COLUMN.fullmatch(cell)) for cell in cells)
    return wanted, min(2, familiar), sum(bool(re.fullmatch(r"[\w.-]+", cell)) for cell in cells)


def _records(
    source: str, lines: Iterator[str], line: int, separator: str, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's first line number and its cells. TSV may be quoted (by spreadsheets) or not (by scripts)."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for text in lines:
            taken.append(text)
            yield text

    reader, width = csv.reader(noted(), delimiter=separator, skipinitialspace=spaced, strict=True), 0
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if separator != "\t" or len(taken) > 1:
                raise UserError(f"{source}, line {line}: broken CSV ({error}). {_QUOTING}") from None
            cells = taken[0].rstrip("\r\n").split("\t")
        width = width or len(cells)
        if separator == "\t" and len(taken) > 1 and width > 1:
            require(
                not all(text.count("\t") == width - 1 and text[0] != "\t" for text in taken),
                f"{source}, line {line}: a quote opens here and closes on line {line + len(taken) - 1}, "
                f"so these lines could be one row or {len(taken)}. {_QUOTING}",
            )
        yield line, cells
        line += len(taken)
        taken.clear()


def _value(cell: str) -> Any:
    """Parses a cell that holds messages, as JSON or as pandas writes them. Any other cell stays text."""
    if not re.match(rf"""\s*\[?\s*\{{\s*["']{_MESSAGE_FIELD}["']\s*:""", cell):
        return cell
    if (value := parsed(cell)) is cell:
        with suppress(ValueError, SyntaxError):
            # pandas writes a NumPy array with no commas between its messages.
            value = ast.literal_eval(re.sub(rf"\}}\s+(?=\{{'{_MESSAGE_FIELD}': )", "}, ", cell.strip()))
    if value is cell and cell.lstrip().startswith("["):
        raise csv.Error("a cell starts like a list of messages, but cannot be parsed as one. Write it as valid JSON")
    # An answer can be JSON too, such as {"value": 4}.
    items = value if isinstance(value, list) else [value]
    return value if all(isinstance(item, dict) and {"role", "from"} & {*item} for item in items) else cell
