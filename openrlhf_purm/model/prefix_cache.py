"""Scores with a hybrid model, whose recurrent layers cannot take a packed row.

A prompt that several responses share is computed once, and the responses continue from copies of its cache.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.model import forward
from openrlhf_purm.model.packable import TOLERANCE
from openrlhf_purm.model.packing import walk

FAMILIES = ("granitemoehybrid", "lfm2", "olmo_hybrid", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next", "zamba2")
"""The families that are tested to continue from a cache exactly. Jamba and MiniMax do not, and in bf16 a trial alone
could mistake Jamba's error for rounding."""

MOST_COPIES = 64
"""A recurrent state can take tens of megabytes, however short its sequence is."""


def enable_if_exact(backbone: Any, pooling: str) -> None:
    """Marks the backbone for this path, if a trial gives what one pass over the whole sequences does."""
    config = backbone.config
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    # Dynamic RoPE and LongRoPE would give the prefix other frequencies than the whole sequence has.
    if config.model_type not in FAMILIES or pooling != "last" or rope in ("dynamic", "longrope"):
        return
    middle = min(1000, config.vocab_size // 2)
    trial = [[middle + token for token in (*range(12), *ending)] for ending in ([12, 13], [14, 15, 16], [17])]
    with torch.no_grad():
        expected, found = forward.run_padded(backbone, trial, pooling).pooled, pooled(backbone, trial)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    backbone.continues_from_cache = bool(errors.max() <= TOLERANCE[backbone.dtype])


def is_worthwhile(backbone: Any, sequences: Sequence[Tokens], budget: int) -> bool:
    """Whether the sequences share enough to pay for the extra passes, which is a quarter of `budget`."""
    enabled = getattr(backbone, "continues_from_cache", False)
    return enabled and 4 * (len(sequences) - 1) * _shared(sequences) >= budget


def batches(backbone: Any, sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Like `forward.batches`, but sequences with a long common prefix get a batch of their own."""
    if not getattr(backbone, "continues_from_cache", False):
        yield from forward.batches(backbone, sequences, budget)
        return
    alone: list[int] = []
    for group in _groups(sequences, budget):
        if is_worthwhile(backbone, [sequences[index] for index in group], budget):
            yield group
        else:
            alone += group
    for batch in forward.batches(backbone, [sequences[index] for index in alone], budget):
        yield [alone[place] for place in batch]


def pooled(backbone: Any, sequences: Sequence[Tokens]) -> Tensor:
    """Returns each sequence's last hidden state in fp32. Padding is on the right, where it needs no mask."""
    device, shared = backbone.device, _shared(sequences)
    cache = backbone(torch.tensor([sequences[0][:shared]], device=device), use_cache=True).past_key_values
    found: dict[int, Tensor] = {}
    similar = defaultdict(list)  # Endings within a factor of two in length share a pass.
    for index, ids in enumerate(sequences):
        similar[max(len(ids) - shared, 16).bit_length()].append(index)
    for members in similar.values():
        endings, copies = [torch.tensor(sequences[index][shared:]) for index in members], copy.deepcopy(cache)
        copies.reorder_cache(torch.zeros(len(members), dtype=torch.long, device=device))
        output = backbone(pad_sequence(endings, batch_first=True).to(device), past_key_values=copies, use_cache=True)
        last = output.last_hidden_state[range(len(members)), [len(ids) - 1 for ids in endings]]
        found.update(zip(members, last.float().to(device), strict=True))
    return torch.stack([found[index] for index in range(len(sequences))])


def _shared(sequences: Sequence[Tokens]) -> int:
    """The length of the common prefix, leaving each sequence at least its last token."""
    return len(commonprefix([ids[:-1] for ids in sequences]))


def _groups(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Groups sorted sequences. One joins a group if it shares a quarter of its tokens and the group then saves more."""
    group: list[int] = []
    prefix = longest = 0
    for index, shared in walk(sequences):
        length, count = len(sequences[index]), len(group)
        shared, longest = min(prefix, shared), max(longest, length)
        saves = 4 * shared >= length and count * shared > (count - 1) * prefix
        fits = count < MOST_COPIES and (count + 1) * max(longest - shared, longest / 8) <= 2 * budget
        if not (group and saves and fits):
            yield from filter(None, [group])
            group, shared, longest = [], length, length
        group.append(index)
        prefix = shared
    yield from filter(None, [group])
