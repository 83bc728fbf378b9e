"""The stream of pairs that a model trains on: mixed, halved and flipped as asked."""

import hashlib
import heapq
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from openrlhf_purm.data.config import DataConfig
from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sample import Pair
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.errors import UserError, require


def prompt_group(pair: Pair) -> int:
    """A number that pairs share if their prompts open alike, the same in every process."""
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
            sources, mixing_weights(config.dataset_probs, len(sources), "--data.dataset_probs"), config, rng, tally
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


def _mix(
    sources: list[str], weights: list[float], config: DataConfig, rng: random.Random, tally: Tally | None
) -> Iterator[Pair]:
    streams = [_read(source, config, tally) for source in sources]
    unfinished = set(range(len(sources)))
    while unfinished:
        (index,) = rng.choices(range(len(sources)), weights)
        if pair := next(streams[index], None):
            yield pair
        else:
            unfinished.discard(index)
            streams[index] = _read(sources[index], config)
