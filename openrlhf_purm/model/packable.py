"""Decides whether a backbone can compute shared prefixes once: by what its config says, and then by trying it."""

import logging
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from openrlhf_purm.errors import first_line
from openrlhf_purm.model import forward
from openrlhf_purm.model.last_layer import skip_unread
from openrlhf_purm.model.packing import ATTENTION

log = logging.getLogger(__name__)

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.15}
"""The largest difference that rounding explains, relative to the norm of the hidden state."""

_LONG_RANGE = ("attention_chunk_size", "attn_temperature_tuning", "index_topk", "keep_window_size")
"""Settings that change attention only in long sequences, where a short trial would not see it."""
_TREE = [[*range(12), 12], [*range(12), 13], [0, 1, 2, 14, 15], [*range(12)]]
"""Sequences that share prefixes and then differ in a token or two, so that any leak between them changes the result."""
_WINDOW = 3


def pack_if_exact(backbone: Any, pooling: str) -> None:
    """Switches the backbone to the packed path, if that gives what its own attention does."""
    config = backbone.config
    if forward.is_packed(backbone) or pooling != "last" or not only_attends(backbone):
        return
    stock, middle = config._attn_implementation, min(1000, config.vocab_size // 2)
    tree = [[middle + token for token in branch] for branch in _TREE]  # The first ids are often untrained.
    # A sliding window is made short for the trial, so that a short sequence leaves it.
    short = (
        patch.object(config, "sliding_window", _WINDOW) if getattr(config, "sliding_window", None) else nullcontext()
    )
    with short, torch.no_grad():
        expected = forward.run_padded(backbone, tree, pooling).pooled
        backbone.set_attn_implementation(ATTENTION)
        hooks = skip_unread(forward.layers(backbone)[-1])
        if _agrees(backbone, tree, expected):
            return
        for hook in hooks:
            hook.remove()
        if not _agrees(backbone, tree, expected):
            backbone.set_attn_implementation(stock)


def only_attends(backbone: Any) -> bool:
    """Whether the config says that tokens meet only in causal attention, with or without a sliding window."""
    config = backbone.config
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return (
        backbone._supports_attention_backend
        and not config.sub_configs
        and forward.is_causal(config)
        and {*kinds} <= {"full_attention", "sliding_attention"}
        and not any(getattr(config, name, None) for name in _LONG_RANGE)
    )


def _agrees(backbone: Any, tree: list[list[int]], expected: Tensor) -> bool:
    try:
        found = forward.run(backbone, tree, "last").pooled
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:  # A family that does not hand our arguments on to its attention fails in its own way.
        log.debug(f"{backbone.config.model_type} takes padded batches: {first_line(error)}")
        return False
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    return forward.is_packed(backbone) and bool(errors.max() <= TOLERANCE[backbone.dtype])
