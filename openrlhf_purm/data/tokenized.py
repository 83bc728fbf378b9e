"""Pairs as token ids in a memory-mapped file, so that memory does not grow with the data."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.errors import UserError

T = TypeVar("T")


@dataclass
class Tally:
    """What became of the pairs that were read."""

    read: int = 0
    identical: int = 0
    prompt_cut: int = 0
    response_cut: int = 0

    def __str__(self) -> str:
        return (
            f"read {self.read:,} pairs, dropped {self.identical:,} whose sides have the same tokens, "
            f"cut the prompt of {self.prompt_cut:,} and a response of {self.response_cut:,}"
        )


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


@contextmanager
def tokenized(pairs: Iterable[Pair], render: Renderer) -> Iterator[tuple[Any, Tally]]:
    """A `datasets.Dataset` with a row for each pair. A long response keeps its first window."""
    import pyarrow as pa
    from datasets import Dataset

    tokens = pa.list_(pa.int32())
    schema = pa.schema(
        {"chosen": tokens, "rejected": tokens, "margin": pa.float32(), "group": pa.int64(), "index": pa.int64()}
    )
    tally = Tally()
    with tempfile.NamedTemporaryFile(prefix="purm-", suffix=".arrow") as file:
        with pa.ipc.new_stream(file.name, schema) as writer:
            for chunk in chunks(pairs, 1024):
                sides = render([side for pair in chunk for side in (pair.chosen, pair.rejected)])
                rows = []
                for pair, chosen, rejected in zip(chunk, sides[0::2], sides[1::2], strict=True):
                    if chosen.windows[0] == rejected.windows[0]:
                        tally.identical += 1
                    else:
                        tally.prompt_cut += bool(chosen.prompt_cut or rejected.prompt_cut)
                        tally.response_cut += bool(chosen.response_cut or rejected.response_cut)
                        values = (
                            chosen.windows[0],
                            rejected.windows[0],
                            pair.margin,
                            prompt_group(pair),
                            tally.read - tally.identical,
                        )
                        rows.append(dict(zip(schema.names, values, strict=True)))
                    tally.read += 1
                writer.write_table(pa.Table.from_pylist(rows, schema))
        if tally.read - tally.identical < 2:
            raise UserError(f"too few pairs to learn from: {tally}")
        yield Dataset.from_file(file.name), tally
