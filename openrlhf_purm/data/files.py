"""Reads rows from files and hub data sets, one at a time, remembering where each came from."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from openrlhf_purm.data.messages import has_text
from openrlhf_purm.data.tables import read_table
from openrlhf_purm.errors import RowError, UserError, first_line, require

MAX_LINE = 200_000_000
_FORMATS = "JSON, JSON Lines, CSV or TSV (any may be gzipped), Parquet or Arrow"


@dataclass(frozen=True)
class Row:
    """One row of data. It records which of its columns were read, so that unused columns can be reported."""

    where: str
    """The file and the line or row, for messages."""
    fields: dict[str, Any]
    """The values by column name. Names are normalised to lower case with underscores."""
    used: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, where: str, record: Mapping[str, Any]) -> "Row":
        fields = {_column_name(key): value for key, value in record.items()}
        if len(fields) < len(record):
            twins = [str(key) for key in record if [*map(_column_name, record)].count(_column_name(key)) > 1]
            raise RowError(f"{where}: the columns `{'` and `'.join(twins)}` cannot be told apart. Rename one")
        if isinstance(request := fields.get("input"), Mapping) and "messages" in request:  # OpenAI's fine-tuning files.
            fields = {name: value for name, value in request.items() if name != "messages"} | fields
            fields["input"] = request["messages"]
        return cls(where, fields)

    def __getitem__(self, column: str) -> Any:
        if (value := self.get(column)) is None:
            found = ", ".join(name for name, value in self.fields.items() if value is not None)
            raise UserError(f"there is no `{column}`. The columns are: {found}")
        return value

    def get(self, column: str) -> Any:
        self.used.add(name := _column_name(column))
        return self.fields.get(name)

    def has(self, *columns: str) -> bool:
        return all(self.fields.get(_column_name(column)) is not None for column in columns)

    def names(self, column: str) -> bool:
        """Whether the row has the column, even if its value is null."""
        return _column_name(column) in self.fields

    def leave_unread(self, column: str) -> None:
        self.used.discard(_column_name(column))

    @property
    def unread(self) -> list[str]:
        """The columns that hold text which nothing has read."""
        return [name for name, value in self.fields.items() if name not in self.used and has_text(value)]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Prefixes any `UserError` raised in the block with this row's file and line."""
        try:
            yield
        except RowError:
            raise
        except UserError as error:
            raise RowError(f"{self.where}: {error}") from error


@lru_cache(1024)
def _column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def split_sources(text: str) -> list[str]:
    """Splits a comma-separated list of sources, keeping commas that are part of an existing path."""
    pieces, sources = text.split(","), []
    while pieces:
        ends = range(len(pieces), 1, -1)
        end = next((end for end in ends if _exists(",".join(pieces[:end]).strip())), 1)
        sources.append(",".join(pieces[:end]).strip())
        del pieces[:end]
    return sources


def _exists(source: str) -> bool:
    """Whether the path exists. It may be written as NAME=PATH, as a reward model can be."""
    return any(map(os.path.exists, (source, source.partition("=")[2])))


def read_rows(source: str, split: str = "train", column: str | None = None) -> Iterator[Row]:
    """Yields the rows of a file, a data set's folder, or a hub data set (`name`, `name:configuration`, `name@folder`).

    `column` names a column that the rows must have, which helps to find the header line of a CSV or TSV file.
    """
    try:
        yield from _rows(source, _records(source, split, column))
    # This error has its own location. As a RowError, it does not get another row's location added.
    except UserError as error:
        raise RowError(str(error)) from None
    except UnicodeDecodeError:
        raise UserError(f"{source} is not UTF-8 text. Save it as UTF-8") from None
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise UserError(f"cannot read {source}: {first_line(error)}") from error


def rows_in(name: str, records: Iterable[Any]) -> Iterator[Row]:
    """Yields rows from dictionaries in memory, such as those of a `datasets.Dataset`."""
    return _rows(name, _numbered(records if isinstance(records, list) else map(_without_filler, records)))


def _rows(source: str, records: Iterator[tuple[str, Any]]) -> Iterator[Row]:
    empty = True
    for place, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{source}, {place}: expected an object with columns, but found {record!r:.60}")
        if any(value is not None for value in record.values()):
            empty = False
            yield Row.of(f"{source}, {place}", record)
    require(not empty, f"{source} has no rows")


def _records(source: str, split: str, column: str | None) -> Iterator[tuple[str, Any]]:
    path = Path(source)
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if path.is_dir() or (not path.exists() and _is_hub_name(source, suffix)):
        yield from _numbered(map(_without_filler, _data_set(source, split)))
    elif not path.exists():
        raise UserError(f"{source} does not exist")
    elif suffix == ".parquet":
        from pyarrow.parquet import ParquetFile

        records = chain.from_iterable(batch.to_pylist() for batch in ParquetFile(path).iter_batches(1024))
        yield from _numbered(map(_without_filler, records))
    elif suffix == ".arrow":
        from datasets import Dataset

        yield from _numbered(map(_without_filler, Dataset.from_file(source)))
    elif suffix in (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ""):
        with (gzip.open if name.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig") as file:
            lines = _lines(source, file)
            yield from read_table(source, lines, column) if suffix in (".csv", ".tsv") else _json(source, lines)
    else:
        raise UserError(f"{source}: cannot read a {suffix} file. Use {_FORMATS}")


def _lines(source: str, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            one_array = number == 1 and line.lstrip().startswith("[")
            require(one_array, f"{source}, line {number}: it has over {MAX_LINE:,} characters, which is the limit")
            line += file.readline()
        yield line


def _is_hub_name(source: str, suffix: str) -> bool:
    is_file = suffix in (".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".csv", ".tsv", ".txt")
    return not is_file and re.fullmatch(r"\w[\w.-]*/[\w.-]+([:@].+)?", source) is not None


def _without_filler(value: Any, in_list: bool = False) -> Any:
    """Removes the null fields that Arrow adds to messages, tool calls and tools to give them all one schema."""
    if isinstance(value, list):
        return [_without_filler(item, in_list=True) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: _without_filler(item, in_list) for key, item in value.items() if item is not None or not in_list}


def _numbered(records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _json(source: str, lines: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """JSON Lines, or one array if the text opens with a bracket."""
    first = True
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        whole = first and (line.lstrip().startswith("[") or line.strip() == "{")
        first = False
        try:
            value = json.loads("".join([line, *lines]) if whole else line.rstrip())
        except json.JSONDecodeError as error:
            place = f"line {number + error.lineno - 1}, column {error.colno}"
            raise UserError(f"{source}, {place}: broken JSON ({error.msg})") from None
        yield from _numbered(value) if whole and isinstance(value, list) else [(f"line {number}", value)]


def _data_set(source: str, split: str) -> Any:
    import datasets

    name, _, folder = source.partition("@")
    try:
        if any((Path(name) / marker).exists() for marker in ("state.json", "dataset_dict.json")):
            data = datasets.load_from_disk(name)
        else:
            data = datasets.load_dataset(*name.split(":", 1), data_dir=folder or None)
    except (RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"cannot read {source}: {first_line(error.__cause__ or error)}") from error
    if not isinstance(data, dict):
        return data
    if split not in data:
        raise UserError(f"{source} has no split `{split}`. It has: {', '.join(data)}")
    return data[split]
