"""Lays sequences out in one row with no padding, so that every shared prefix is computed once.

Sorted sequences form a trie: each one shares a prefix with the one before it and adds the rest as new tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from openrlhf_purm.data.rendering import Tokens, shared_length
from openrlhf_purm.model.attention import Bucketed, Kernel, Scoring, Span, best_kernel, send

ATTENTION = "purm_packed"


@dataclass(frozen=True)
class Attention:
    """Which tokens of a row see which. Layers share it, so a kernel is planned once for each device and window."""

    spans: list[Span]
    rows: Tensor | None = None
    """The positions of the queries, if only some tokens are queries. The output for the other tokens is zero."""
    kernels: dict[object, Kernel] = field(default_factory=dict)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scoring: Scoring) -> Tensor:
        """[tokens, heads, size] in and out."""
        device, plain = query.device, scoring.is_plain
        if (kind := (device, window, plain)) not in self.kernels:
            window = window if window and any(len(span.keys) > window for span in self.spans) else None
            if plain and value.shape == key.shape:
                kernel = best_kernel(device, value.dtype, query.shape[1], *key.shape[1:])
                self.kernels[kind] = kernel(self.spans, device, window)
            else:
                self.kernels[kind] = Bucketed(self.spans, device, window, plain)
        output = self.kernels[kind](query, key, value, scoring)
        if self.rows is None:
            return output
        return output.new_zeros(len(query), *output.shape[1:]).index_copy(0, self.rows.to(device), output)


@dataclass(frozen=True)
class Packing:
    input_ids: Tensor
    """[1, tokens]"""
    position_ids: Tensor
    """[1, tokens]"""
    paths: list[np.ndarray]
    """For each sequence, in the order given, the places of its tokens in the row."""
    ends: Tensor
    """[sequences] The place of each one's last token."""
    everywhere: Attention
    at_ends: Attention

    @classmethod
    def of(cls, sequences: Sequence[Tokens], device: torch.device) -> Self:
        ids: Tokens = []
        spans, found, path = [], {}, np.empty(0, dtype=np.int64)
        for index, shared in walk(sequences):
            new = sequences[index][shared:]
            found[index] = path = np.concatenate([path[:shared], np.arange(len(ids), len(ids) + len(new))])
            ids += new
            spans += [Span(path, shared)] if new else []
        paths = [found[index] for index in range(len(sequences))]
        positions = np.concatenate([np.arange(first, len(keys)) for keys, first in spans])
        lasts = {path[-1]: Span(path, len(path) - 1) for path in paths}
        input_ids, position_ids, ends, rows = (
            send(np.array(values), device) for values in ([ids], [positions], [path[-1] for path in paths], list(lasts))
        )
        return cls(input_ids, position_ids, paths, ends, Attention(spans), Attention(list(lasts.values()), rows))


def packed_batches(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Groups the sequences' indices into batches that each pack into about `budget` tokens."""
    batch: list[int] = []
    tokens = keys = 0
    for index, shared in walk(sequences):
        length = len(sequences[index])
        # A new batch has to compute the shared prefix again. So a batch may grow to twice the budget while it waits for
        # a sequence that shares less than a quarter of its tokens. Each span copies its keys, so they are limited too.
        limit = budget if 4 * shared < length else 2 * budget
        if batch and (tokens + length - shared > limit or keys + length > 16 * budget):
            yield batch
            batch, tokens, keys, shared = [], 0, 0, 0
        batch.append(index)
        tokens += length - shared
        keys += length
    if batch:
        yield batch


def walk(sequences: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Each index in sorted order, with the number of tokens that its sequence shares with the one before."""
    previous: Tokens = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


@torch.compiler.disable
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention: Attention,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    if any(isinstance(one, Tensor) for one in (attention_mask, *others.values())):
        raise NotImplementedError("this layer passes its own attention mask or bias, so its input cannot be packed")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attention(query, key, value, _window(module), Scoring(dropout, scaling, softcap, s_aux))[None], None


def _window(layer: Any) -> int | None:
    """Reads a layer's sliding window from the config, because not every family passes it to its attention."""
    kinds = getattr(layer.config, "layer_types", None)
    slides = not kinds or kinds[layer.layer_idx] == "sliding_attention"
    return getattr(layer.config, "sliding_window", None) if slides else None


AttentionInterface.register(ATTENTION, _attend)
