"""Selects the training pairs: mixes data sets, takes a half or a sample, and flips labels, as configured."""

import hashlib
import heapq
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from openrlhf_purm.data.config import DataConfig
from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import UserError, require


def prompt_group(pair: Pair) -> int:
    """Returns a hash of the pair's first user message, which is the same in every process.

    If that message is missing or empty, one of the responses is hashed instead.
    """
    opening = next((message.content for message in pair.chosen.prompt if message.role == "user"), "")
    opening = opening or min(pair.chosen.response, pair.rejected.response)
    return int.from_bytes(hashlib.blake2b(opening.encode(), digest_size=7).digest())


def training_pairs(config: DataConfig, seed: int, tally: Tally | None = None) -> Iterator[Pair]:
    sources = split_sources(config.dataset)
    rng = random.Random(seed)
    if config.dataset_probs is None:
        pairs: Iterator[Pair] = chain.from_iterable(_read(source, config, tally) for source in sources)
    else:
        pairs = _mix(
            sources, mixing_weights(config.dataset_probs, len(sources), "--data.dataset_probs"), config, seed, tally
        )
    if config.sample:
        pairs = iter(heapq.nsmallest(config.sample, pairs, key=lambda _: rng.random()))
    for pair in pairs:
        yield replace(pair, chosen=pair.rejected, rejected=pair.chosen) if rng.random() < config.flip_labels else pair


def _read(source: str, config: DataConfig, tally: Tally | None = None) -> Iterator[Pair]:
    pairs = islice(read_pairs(source, config, config.dataset_split, tally), config.max_samples)
    return (pair for pair in pairs if config.half in (None, ("proxy", "gold")[prompt_group(pair) % 2]))


def mixing_weights(text: str, count: int, flag: str) -> list[float]:
    message = f"{flag} needs a positive number for each of the {count} data sets, not {text!r}"
    try:
        weights = [float(weight) for weight in text.split(",")]
    except ValueError:
        raise UserError(message) from None
    require(len(weights) == count and all(0 < weight < float("inf") for weight in weights), message)
    return [weight / sum(weights) for weight in weights]


def mixing_order(sizes: Sequence[int], weights: list[float], seed: int) -> Iterator[int]:
    """Yields the index of the data set for each row, as OpenRLHF mixes them. Each repeats until all are exhausted."""
    import numpy as np
    from datasets import Dataset, interleave_datasets

    parts = [Dataset.from_dict({"part": np.full(size, number)}) for number, size in enumerate(sizes)]
    mixed = interleave_datasets(parts, weights, seed, stopping_strategy="all_exhausted")
    return (part for block in mixed.iter(4096) for part in block["part"])


def _mix(
    sources: list[str], weights: list[float], config: DataConfig, seed: int, tally: Tally | None
) -> Iterator[Pair]:
    def again_and_again(source: str) -> Iterator[Pair]:
        while True:
            yield from _read(source, config)

    sizes = [sum(1 for _ in _read(source, config, tally)) for source in sources]
    require(all(sizes), f"{sources[sizes.index(min(sizes))]} has no pairs in this half")
    streams = list(map(again_and_again, sources))
    return (next(streams[part]) for part in mixing_order(sizes, weights, seed))
