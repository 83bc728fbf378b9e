"""Reads several responses to each prompt."""

from collections import defaultdict
from collections.abc import Iterator

from openrlhf_purm.data.config import Columns
from openrlhf_purm.data.files import read_rows
from openrlhf_purm.data.layouts import read_pairs, read_samples
from openrlhf_purm.data.sample import Message, Sample
from openrlhf_purm.data.sides import one_side, prompt_of, with_system
from openrlhf_purm.errors import require


def read_candidates(source: str, split: str = "train", columns: Columns | None = None) -> list[list[Sample]]:
    """Grouped by prompt, in the order in which the prompts first come."""
    groups: defaultdict[tuple[Message, ...], list[Sample]] = defaultdict(list)
    for sample in _samples(source, split, columns or Columns()):
        groups[sample.prompt].append(sample)
    return list(groups.values())


def _samples(source: str, split: str, columns: Columns) -> Iterator[Sample]:
    first = next(read_rows(source, split))
    if first.has("responses"):
        for row in read_rows(source, split):
            with row.blamed():
                require(isinstance(row["responses"], list) and row["responses"], "`responses` must be a list of texts")
                yield from (with_system(row, one_side(prompt_of(row), response)) for response in row["responses"])
    elif first.has("response") or (first.has("messages") and not first.has("chosen")):
        yield from read_samples(source, split)
    else:  # A response may stand in many pairs, and is still one candidate.
        pairs = read_pairs(source, columns, split)
        yield from dict.fromkeys(side for pair in pairs for side in (pair.chosen, pair.rejected))
