"""Causal attention over sequences that are packed into one row, where several may share the tokens of a prefix."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from math import ceil, log2
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MASKED_QUERIES = 256


def send(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies an array to a device. It is pinned first, or the copy would wait for all the work queued on the GPU."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Span(NamedTuple):
    """The tokens that one sequence adds to the row, which are its queries, and all the tokens that they attend to."""

    keys: np.ndarray
    """The positions in the row of all the sequence's tokens."""
    first: int
    """The length of the prefix that an earlier sequence has already computed. The later keys are also the queries."""

    @property
    def queries(self) -> np.ndarray:
        return self.keys[self.first :]

    def pieces(self, size: int, window: int | None) -> Iterator["Span"]:
        """Splits the span into spans of at most `size` queries, and drops the keys that no query's window reaches."""
        for first in range(self.first, len(self.keys), size):
            start = max(0, first - window + 1) if window else 0
            yield Span(self.keys[start : first + size], first - start)


class Scoring(NamedTuple):
    """How a layer turns queries and keys into weights."""

    dropout: float = 0.0
    scale: float | None = None
    cap: float | None = None
    """Soft-capping, as in Gemma 2: a score s becomes cap · tanh(s / cap)."""
    sinks: Tensor | None = None
    """[heads] Attention sinks, as in gpt-oss: an extra score that takes part in the softmax but has no value."""

    @property
    def is_plain(self) -> bool:
        return self.cap is None and self.sinks is None


class Ragged:
    """One call of FlashAttention's variable-length kernel, which lines a span's last query up with its last key."""

    def __init__(self, spans: Sequence[Span], device: torch.device, window: int | None = None) -> None:
        self.window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        sides = [span.queries for span in spans], [span.keys for span in spans]
        self.queries, self.keys = (send(np.concatenate(side), device) for side in sides)
        self.starts = [send(np.cumsum([0, *map(len, side)], dtype=np.int32), device) for side in sides]
        self.longest = [max(2, *map(len, side)) for side in sides]  # A 1 would select the kernel for decoding.

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes three [tokens, heads, size] tensors. Returns a row for each query, in the order of the spans."""
        # Under autocast the rotary embedding gives fp32.
        query, key = query.to(value.dtype).index_select(0, self.queries), key.to(value.dtype).index_select(0, self.keys)
        value, causal, debug = value.index_select(0, self.keys), True, False
        sizes, settings = (*self.starts, *self.longest), self.window | {"scale": scoring.scale}
        return _flash(query, key, value, *sizes, scoring.dropout, causal, debug, **settings)[0]


# torch's own `varlen_attn` wraps this, but its arguments differ between the releases that we support.
_flash = torch.ops.aten._flash_attention_forward


class Bucketed:
    """A call of SDPA for each bucket of spans of similar shape. They are padded by repeating their last token."""

    def __init__(
        self, spans: Sequence[Span], device: torch.device, window: int | None = None, plain: bool = True
    ) -> None:
        if window or not plain:  # These need a mask. Short pieces keep it from growing quadratically.
            spans = [piece for span in spans for piece in span.pieces(MASKED_QUERIES, window)]
        buckets: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, (keys, first) in enumerate(spans):
            # With little shared, a causal call over the whole sequence is cheaper than a masked one over the rest.
            causal = plain and 2 * first < len(keys) <= (window or len(keys))
            buckets[_size_class(len(keys)), 0 if causal else _size_class(len(keys) - first)].append(index)

        self.masks: list[Tensor | None] = []
        query_places, key_places, results, offset = [], [], {}, 0
        for (_, masked), members in buckets.items():
            key_places.append(_stack([spans[index].keys for index in members]))
            positions = [np.arange(spans[index].first * bool(masked), len(spans[index].keys)) for index in members]
            query_places.append(key_places[-1].gather(1, _stack(positions)))
            self.masks.append(_mask(_stack(positions).to(device), key_places[-1].shape[1], window) if masked else None)
            for index, asked in zip(members, positions, strict=True):
                results[index] = offset + np.flatnonzero(asked >= spans[index].first)
                offset += query_places[-1].shape[1]
        self.queries, self.keys = _Gather(query_places, device), _Gather(key_places, device)
        self.results = torch.from_numpy(np.concatenate([results[index] for index in range(len(spans))])).to(device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes three [tokens, heads, size] tensors. Returns a row for each query, in the order of the spans."""
        outputs = []
        for q, k, v, mask in zip(self.queries(query), self.keys(key), self.keys(value), self.masks, strict=True):
            if q.is_cuda or not scoring.is_plain:  # On CUDA, masks and fp32 need a key head for every query head.
                k, v = (states.repeat_interleave(q.shape[1] // states.shape[1], dim=1) for states in (k, v))
            if scoring.is_plain:
                output = F.scaled_dot_product_attention(
                    q,
                    k,
                    v,
                    mask,
                    scoring.dropout,
                    mask is None,
                    scale=scoring.scale,
                    enable_gqa=q.shape[1] != k.shape[1],
                )
            else:
                output = _by_hand(q, k, v, mask, scoring)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.results)


def _mask(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """[spans, 1, queries, keys] Whether the query at each position sees each key."""
    positions, columns = positions[:, None, :, None], torch.arange(keys, device=positions.device)
    return (columns <= positions) & (columns > positions - window) if window else columns <= positions


def _by_hand(query: Tensor, key: Tensor, value: Tensor, mask: Any, scoring: Scoring) -> Tensor:
    """Computes attention explicitly, because SDPA supports neither soft-capping nor sinks."""
    scores = (query @ key.mT).float() * (scoring.scale or query.shape[-1] ** -0.5)
    scores = (scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores).masked_fill(~mask, -torch.inf)
    if scoring.sinks is not None:
        scores = torch.cat([scores, scoring.sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], dim=-1)
    return F.dropout(scores.softmax(-1)[..., : key.shape[2]], scoring.dropout).to(value.dtype) @ value


class _Gather:
    """One gather for all buckets, so that the backward pass has one scatter."""

    def __init__(self, places: list[Tensor], device: torch.device) -> None:
        self.shapes = [place.shape for place in places]
        self.places = torch.cat([place.flatten() for place in places]).to(device)

    def __call__(self, states: Tensor) -> list[Tensor]:
        """[spans, heads, tokens, size] for each bucket."""
        parts = states.index_select(0, self.places).split([shape.numel() for shape in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]


def _size_class(length: int) -> int:
    return ceil(3 * log2(max(length, 16)))


def _stack(rows: list[np.ndarray]) -> Tensor:
    columns = np.arange(max(map(len, rows)))
    return torch.from_numpy(np.stack([row.take(columns, mode="clip") for row in rows]))


Kernel = Ragged | Bucketed


@cache
def best_kernel(device: torch.device, dtype: torch.dtype, heads: int, key_heads: int, size: int) -> type[Kernel]:
    """Returns FlashAttention if it runs with this device, type and size and agrees with SDPA, and otherwise SDPA."""
    if device.type == "meta":  # Only the memory plan runs on this device, and it plans for a GPU.
        return Ragged
    spans, windows = [Span(np.arange(9), 0), Span(np.r_[:6, 9:12], 6)], (None, 4)
    rng = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(12, n, size, generator=rng).to(device, dtype) for n in (heads, key_heads, key_heads))
    try:
        found = torch.cat([Ragged(spans, device, window)(q, k, v, Scoring()) for window in windows])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return Bucketed
    expected = torch.cat([Bucketed(spans, device, window)(q, k, v, Scoring()) for window in windows])
    return Ragged if torch.allclose(found.float(), expected.float(), atol=0.05) else Bucketed
