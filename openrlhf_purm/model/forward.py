"""The one batched forward pass: token sequences in, a pooled hidden state for each out."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.model.last_layer import skip_unread
from openrlhf_purm.model.packing import ATTENTION, Packing, packed_batches

PACKABLE = ("gemma", "gpt2", "gpt_neox", "granite", "llama", "mistral", "olmo2", "phi", "qwen2", "qwen3", "smollm3")
"""Decoders whose tokens meet only in plain causal attention. The tests compare each with its stock forward pass."""


def default_pooling(model_type: str) -> str:
    """A decoder has seen everything only at its last token. An encoder is averaged."""
    decoder = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return "last" if decoder else "mean"


def choose_attention(backbone: Any, pooling: str, max_len: int) -> None:
    """Switches the backbone to the packed path, if that gives what its own attention would."""
    config = backbone.config
    window = getattr(config, "sliding_window", None) or max_len
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    if config.model_type in PACKABLE and pooling == "last" and window >= max_len and causal:
        if not is_packed(backbone):
            backbone.set_attn_implementation(ATTENTION)
            skip_unread(layers(backbone)[-1])
    elif getattr(config, "attn_logit_softcapping", None):  # SDPA would silently skip the cap.
        backbone.set_attn_implementation("eager")


def layers(backbone: Any) -> torch.nn.ModuleList:
    return max((part for part in backbone.modules() if isinstance(part, torch.nn.ModuleList)), key=len)


def compile_layers(backbone: Any) -> None:
    """Layers of one class share their compiled code. The last is left out: its hooks would need more of their own."""
    for layer in list(layers(backbone))[:-1]:
        layer.compile(dynamic=True)


def is_packed(backbone: Any) -> bool:
    return backbone.config._attn_implementation == ATTENTION


def batches(backbone: Any, sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Indices of sequences that one pass computes in about `budget` tokens."""
    return (packed_batches if is_packed(backbone) else _padded_batches)(sequences, budget)


class Pass(NamedTuple):
    pooled: Tensor
    """[n, width] in fp32."""
    states: Tensor
    """[tokens, width] The last hidden states. Without `every_state`, only the pooled ones may be right."""
    places: Sequence[Any]
    """For each sequence, the rows of `states` that hold its tokens."""


def run(backbone: Any, sequences: Sequence[Tokens], pooling: str, every_state: bool = False) -> Pass:
    """One pass of the backbone."""
    device = backbone.device
    if is_packed(backbone):
        packing = Packing.of(sequences, device)
        states = backbone(
            input_ids=packing.input_ids,
            position_ids=packing.position_ids,
            attention=packing.everywhere,
            last_attention=packing.everywhere if every_state else packing.at_ends,
        ).last_hidden_state[0]
        return Pass(states.to(device)[packing.ends].float(), states, packing.paths)

    pad = getattr(backbone.config, "pad_token_id", None) or 0
    input_ids = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True, padding_value=pad).to(device)
    lengths, width = torch.tensor([len(ids) for ids in sequences], device=device), input_ids.shape[1]
    mask = torch.arange(width, device=device) < lengths[:, None]
    inputs = {"input_ids": input_ids, "attention_mask": mask.long()}
    if (separator := getattr(backbone.config, "first_text_ends_at", None)) is not None:
        inputs["token_type_ids"] = ((input_ids == separator).cumsum(1) > (input_ids == separator)).long()
    output = backbone(**inputs)
    if pooling == "classifier":
        return Pass(output.logits.float(), output.logits, [])
    states = output.last_hidden_state.to(device)
    if pooling == "last":
        pooled = states[torch.arange(len(lengths)), lengths - 1].float()
    else:
        pooled = states.float().masked_fill(~mask[..., None], 0).sum(1) / lengths[:, None]
    return Pass(
        pooled, states.flatten(0, 1), [range(row * width, row * width + len(ids)) for row, ids in enumerate(sequences)]
    )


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
