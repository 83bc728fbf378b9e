"""Lays sequences out in one row with no padding, so that every shared prefix is computed once.

Sorted sequences form a trie: each one shares a prefix with the one before it and adds the rest as new tokens.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil, log2
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from openrlhf_purm.data.rendering import Tokens, shared_length

ATTENTION = "purm_packed"


@dataclass(frozen=True)
class Bucket:
    """Sequences of similar shape, whose attention is one call. Rows are padded by repeating their last token."""

    queries: Tensor
    """[sequences, Q] Places in the row."""
    keys: Tensor
    """[sequences, K] Places in the row."""
    mask: Tensor | None
    """[sequences, 1, Q, K], or None where the queries are the whole sequence and attention is plainly causal."""


@dataclass(frozen=True)
class Packing:
    input_ids: Tensor
    """[1, tokens]"""
    position_ids: Tensor
    """[1, tokens]"""
    paths: list[Any]
    """For each sequence, in the order given, the places of its tokens in the row."""
    buckets: list[Bucket]
    unpack: Tensor
    """[tokens] The place of each token among the buckets' queries."""

    @classmethod
    def of(cls, sequences: Sequence[Tokens], device: torch.device) -> Self:
        ids: Tokens = []
        positions: list[int] = []
        paths: list[Any] = [None] * len(sequences)
        shapes: dict[tuple[int, int], list[tuple[np.ndarray, int]]] = defaultdict(list)
        path = np.empty(0, dtype=np.int64)
        for index, shared in _walk(sequences):
            length = len(sequences[index])
            path = np.concatenate([path[:shared], np.arange(len(ids), len(ids) + length - shared)])
            ids += sequences[index][shared:]
            positions += range(shared, length)
            paths[index] = path
            if length > shared:
                # With little shared, a causal call over the whole sequence is cheaper than a masked one over the rest.
                shapes[_size_class(length), 0 if 2 * shared < length else _size_class(length - shared)].append(
                    (path, shared)
                )

        buckets, unpack, offset = [], np.empty(len(ids), dtype=np.int64), 0
        position_ids = torch.tensor(positions, device=device)
        for (_, masked), members in shapes.items():
            keys = _stack([path for path, _ in members]).to(device)
            queries = _stack([path[shared:] for path, shared in members]).to(device) if masked else keys
            for path, shared in members:
                unpack[path[shared:]] = offset + (0 if masked else shared) + np.arange(len(path) - shared)
                offset += queries.shape[1]
            mask = (
                torch.arange(keys.shape[1], device=device) <= position_ids[queries][:, None, :, None]
                if masked
                else None
            )
            buckets.append(Bucket(queries, keys, mask))
        input_ids = torch.tensor([ids], device=device)
        return cls(input_ids, position_ids[None], paths, buckets, torch.from_numpy(unpack).to(device))

    def to(self, device: torch.device) -> Self:
        """accelerate calls this between the GPUs of a sharded model."""
        buckets = [
            Bucket(one.queries.to(device), one.keys.to(device), None if one.mask is None else one.mask.to(device))
            for one in self.buckets
        ]
        return replace(self, buckets=buckets, unpack=self.unpack.to(device))


def packed_batches(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Indices of sequences that pack into about `budget` tokens."""
    batch: list[int] = []
    tokens = keys = 0
    for index, shared in _walk(sequences):
        length = len(sequences[index])
        # A cut recomputes what is shared, so it waits for a sequence that shares little, up to twice the budget.
        limit = budget if 4 * shared < length else 2 * budget
        if batch and (tokens + length - shared > limit or keys + length > 16 * budget):
            yield batch
            batch, tokens, keys, shared = [], 0, 0, 0
        batch.append(index)
        tokens += length - shared
        keys += length
    if batch:
        yield batch


def _walk(sequences: Sequence[Tokens]) -> Iterator[tuple[int, int]]:
    """Each index in sorted order, with the number of tokens that its sequence shares with the one before."""
    previous: Tokens = []
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        yield index, shared_length(previous, sequences[index])
        previous = sequences[index]


def _size_class(length: int) -> int:
    return ceil(3 * log2(max(length, 16)))


def _stack(rows: list[np.ndarray]) -> Tensor:
    columns = np.arange(max(map(len, rows)))
    return torch.from_numpy(np.stack([row.take(columns, mode="clip") for row in rows]))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""

    def gather(states: Tensor, places: list[Tensor]) -> list[Tensor]:
        # One gather for all buckets, so that the backward pass has one scatter.
        rows = states[0].transpose(0, 1).index_select(0, torch.cat([place.flatten() for place in places]))
        parts = zip(rows.split([place.numel() for place in places]), places, strict=True)
        return [part.unflatten(0, place.shape).transpose(1, 2) for part, place in parts]

    buckets = packing.buckets
    queries = gather(query, [bucket.queries for bucket in buckets])
    keys, values = (gather(states, [bucket.keys for bucket in buckets]) for states in (key, value))
    outputs = []
    for bucket, q, k, v in zip(buckets, queries, keys, values, strict=True):
        if q.is_cuda and bucket.mask is not None:  # CUDA's kernel for masks takes no grouped heads.
            k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], dim=1) for states in (k, v))
        output = F.scaled_dot_product_attention(
            q, k, v, bucket.mask, dropout, bucket.mask is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, packing.unpack)[None], None


AttentionInterface.register(ATTENTION, _attend)
