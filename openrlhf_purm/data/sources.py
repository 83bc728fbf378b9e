"""Pairs that can be read more than once, from files or from memory."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Self

from openrlhf_purm.data.config import Columns, DataConfig
from openrlhf_purm.data.files import rows_in, split_sources
from openrlhf_purm.data.layouts import pairs_in, read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.tally import Tally


class PairSource(NamedTuple):
    names: list[str]
    read: Callable[[Tally], Iterator[Pair]]

    @classmethod
    def for_training(cls, config: DataConfig, seed: int) -> Self:
        return cls(split_sources(config.dataset), partial(training_pairs, config, seed))

    @classmethod
    def of(cls, pairs: Any, columns: Columns, split: str = "train") -> Self:
        """Builds a source from a path, a `datasets.Dataset`, a pandas DataFrame or a list of dictionaries."""
        if isinstance(pairs, str | os.PathLike):
            return cls([str(pairs)], partial(read_pairs, str(pairs), columns, split))
        name = getattr(getattr(pairs, "info", None), "dataset_name", None) or "the given pairs"
        if hasattr(pairs, "notna"):
            pairs = pairs.astype(object).where(pairs.notna(), None).to_dict("records")
        records = list(pairs) if isinstance(pairs, Iterator) else pairs
        return cls([name], partial(pairs_in, name, partial(rows_in, name, records), columns))
