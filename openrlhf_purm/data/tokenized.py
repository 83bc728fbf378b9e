"""Pairs as token ids in a memory-mapped file, so that memory does not grow with the data."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require


@contextmanager
def tokenized(
    pairs: Iterable[Pair], render: Renderer, tally: Tally | None = None, starts: bool = False
) -> Iterator[Any]:
    """A `datasets.Dataset` with a row for each pair. With `starts`, a row says where its chosen response starts."""
    import pyarrow as pa
    from datasets import Dataset

    types = {
        **dict.fromkeys(("chosen", "rejected"), pa.list_(pa.int32())),
        **dict.fromkeys(("margin", "target"), pa.float32()),
        **dict.fromkeys(("group", "index", "start"), pa.int64()),
        "augmented": pa.bool_(),
    }
    schema, tally = pa.schema(types), tally or Tally()
    with tempfile.NamedTemporaryFile(prefix="purm-", suffix=".arrow") as file:
        with pa.ipc.new_stream(file.name, schema) as writer:
            for chunk in chunks(pairs, 1024):
                writer.write_table(pa.Table.from_pylist(list(_rows(chunk, render, tally, starts)), schema))
        require(tally.kept >= 2, f"too few pairs to learn from: {tally}")
        yield Dataset.from_file(file.name)


def _rows(pairs: list[Pair], render: Renderer, tally: Tally, starts: bool) -> Iterator[dict[str, Any]]:
    """A response that is too long keeps its first window."""
    sides = render([side for pair in pairs for side in (pair.chosen, pair.rejected)])
    firsts = render.prompt_lengths([pair.chosen for pair in pairs], sides[0::2]) if starts else [0] * len(pairs)
    for pair, chosen, rejected, start in zip(pairs, sides[0::2], sides[1::2], firsts, strict=True):
        if chosen.windows[0] == rejected.windows[0]:
            tally.dropped["whose sides have the same tokens"] += 1
            continue
        yield {
            "chosen": chosen.windows[0],
            "rejected": rejected.windows[0],
            "margin": pair.margin,
            "target": pair.target,
            "group": prompt_group(pair),
            "index": tally.kept + tally.augmented,
            "start": start,
            "augmented": pair.augmented,
        }
        if pair.augmented:
            tally.augmented += 1
        else:
            tally.kept += 1
            tally.prompt_cut += bool(chosen.prompt_cut or rejected.prompt_cut)
            tally.response_cut += bool(chosen.response_cut or rejected.response_cut)
