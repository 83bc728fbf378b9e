"""Pairs as token ids in a memory-mapped file, so that memory does not grow with the data."""

import hashlib
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.rendering import Renderer
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import prompt_group
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import require


def tokenized(pairs: Iterable[Pair], render: Renderer, tally: Tally | None = None, starts: bool = False) -> Any:
    """Returns a `datasets.Dataset` with a row for each pair whose two sides have different tokens.

    The column `given` is the pair's index in `pairs`. If `starts` is set, the column `start` is the token position at
    which the chosen response starts.
    """
    import pyarrow as pa
    from datasets import Dataset

    types = {
        **dict.fromkeys(("chosen", "rejected"), pa.list_(pa.int32())),
        **dict.fromkeys(("margin", "target"), pa.float32()),
        **dict.fromkeys(("group", "index", "given", "start"), pa.int64()),
        "augmented": pa.bool_(),
    }
    schema, tally = pa.schema(types), tally or Tally()
    with tempfile.TemporaryFile() as file:  # The file has no name, so a killed process leaves nothing behind.
        with pa.ipc.new_stream(file, schema) as writer:
            for chunk in chunks(enumerate(pairs), 1024):
                writer.write_table(pa.Table.from_pylist(list(_rows(chunk, render, tally, starts)), schema))
        file.flush()
        mapped = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    require(tally.kept >= 2, f"too few pairs to learn from: {tally}")
    # Without a fingerprint, `datasets` would copy the table to make one.
    return Dataset(pa.ipc.open_stream(mapped).read_all(), fingerprint="pairs")


def digest(data: Any) -> str:
    """Returns a hash of the data set, which changes with any token, any label or the order of the pairs."""
    found = hashlib.sha256()
    for batch in data.data.table.to_batches():
        found.update(batch.serialize())
    return found.hexdigest()[:32]


def _rows(chunk: list[tuple[int, Pair]], render: Renderer, tally: Tally, starts: bool) -> Iterator[dict[str, Any]]:
    """Yields the tokenized pairs. For a response that is too long, only the first window is kept."""
    pairs = [pair for _, pair in chunk]
    sides = render([side for pair in pairs for side in (pair.chosen, pair.rejected)])
    firsts = render.prompt_lengths([pair.chosen for pair in pairs], sides[0::2]) if starts else [0] * len(pairs)
    for (given, pair), chosen, rejected, start in zip(chunk, sides[0::2], sides[1::2], firsts, strict=True):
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
            "given": given,
            "start": start,
            "augmented": pair.augmented,
        }
        if pair.augmented:
            tally.augmented += 1
        else:
            tally.kept += 1
            tally.prompt_cut += bool(chosen.prompt_cut or rejected.prompt_cut)
            tally.response_cut += bool(chosen.response_cut or rejected.response_cut)
