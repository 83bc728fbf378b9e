"""The one batched forward pass: token sequences in, a pooled hidden state for each out."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.model.packing import ATTENTION, Packing, packed_batches

PACKABLE = ("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3", "smollm3")
"""Decoders whose tokens meet only in plain causal attention. The tests compare each with its stock forward pass."""


def default_pooling(config: Any) -> str:
    """A decoder has seen everything only at its last token. An encoder is averaged."""
    name = config.model_type
    return (
        "last"
        if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and name not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
        else "mean"
    )


def choose_attention(backbone: Any, pooling: str, max_len: int) -> None:
    """Switches the backbone to the packed path, if that gives what its own attention would."""
    config = backbone.config
    window = getattr(config, "sliding_window", None) or max_len
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    if config.model_type in PACKABLE and pooling == "last" and window >= max_len and causal:
        backbone.set_attn_implementation(ATTENTION)
    elif getattr(config, "attn_logit_softcapping", None):  # SDPA would silently skip the cap.
        backbone.set_attn_implementation("eager")


def is_packed(backbone: Any) -> bool:
    return backbone.config._attn_implementation == ATTENTION


def batches(backbone: Any, sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Indices of sequences that one pass computes in about `budget` tokens."""
    return (packed_batches if is_packed(backbone) else _padded_batches)(sequences, budget)


def pooled_states(backbone: Any, sequences: Sequence[Tokens], pooling: str) -> Tensor:
    """[n, width] in fp32, from one pass of the backbone."""
    device = backbone.device
    if is_packed(backbone):
        packing = Packing.of(sequences, device)
        output = backbone(input_ids=packing.input_ids, position_ids=packing.position_ids, packing=packing)
        return output.last_hidden_state[0, packing.last].float()

    pad = getattr(backbone.config, "pad_token_id", None) or 0
    input_ids = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True, padding_value=pad).to(device)
    lengths = torch.tensor([len(ids) for ids in sequences], device=device)
    mask = torch.arange(input_ids.shape[1], device=device) < lengths[:, None]
    states = backbone(input_ids=input_ids, attention_mask=mask.long()).last_hidden_state
    if pooling == "last":
        return states[torch.arange(len(lengths)), lengths - 1].float()
    return states.float().masked_fill(~mask[..., None], 0).sum(1) / lengths[:, None]


def _padded_batches(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Longest first, and cut wherever a sequence would be over a fifth padding."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        width = len(sequences[batch[0] if batch else index])
        if batch and (width * (len(batch) + 1) > budget or len(sequences[index]) < 0.8 * width):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
