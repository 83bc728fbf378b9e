"""The batched forward pass, which turns token sequences into one pooled hidden state each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto import modeling_auto

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.model.packing import ATTENTION, Packing, packed_batches

UNPADDABLE = (
    *("big_bird", "bigbird_pegasus", "canine", "convbert", "fnet", "funnel", "mobilebert", "nystromformer"),
    *("t5gemma", "t5gemma2", "xlnet", "yoso"),
)
"""Families in which padding reaches the other tokens in spite of the mask, such as through a convolution."""


def is_decoder(model_type: str) -> bool:
    """Whether it is a causal language model, or a multimodal model around one."""
    names = {model_type, model_type.removesuffix("_text")}
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    # Encoders and encoder–decoders can be given a causal head too.
    others = {"xlnet", *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES}
    return bool(names & causal.keys()) and not names & others and model_type not in ("bigbird_pegasus", "plbart")


def default_pooling(config: Any) -> str:
    """Only a decoder's last token has seen the whole text, so that one is read. An encoder's states are averaged."""
    return "last" if is_decoder(config.model_type) and is_causal(config.get_text_config()) else "mean"


def is_causal(config: Any) -> bool:
    """A decoder's config can make its attention bidirectional. If it does so only within images, text is causal."""
    both_ways = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    return getattr(config, "is_causal", True) and not both_ways


def keep_soft_capping(backbone: Any) -> None:
    """Selects eager attention for a model with soft-capping, which transformers' default, SDPA, would ignore."""
    if getattr(backbone.config.get_text_config(), "attn_logit_softcapping", None):
        backbone.set_attn_implementation("eager")


def _rope_switch(config: Any) -> int | None:
    """LongRoPE changes the frequencies of a whole batch if one sequence is longer than this."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def layers(backbone: Any) -> torch.nn.ModuleList:
    return max((part for part in backbone.modules() if isinstance(part, torch.nn.ModuleList)), key=len)


def compile_layers(backbone: Any) -> None:
    """Compiles the layers, which share one compiled graph. The last is skipped, as its hooks would need another."""
    for layer in list(layers(backbone))[:-1]:
        layer.compile(dynamic=True)


def is_packed(backbone: Any) -> bool:
    return backbone.config._attn_implementation == ATTENTION


def batches(backbone: Any, sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Groups the sequences' indices into batches that each need about `budget` tokens of computation."""
    return (packed_batches if is_packed(backbone) else _padded_batches)(sequences, budget)


class Pass(NamedTuple):
    pooled: Tensor
    """[n, width] in fp32."""
    states: Tensor
    """[tokens, width] The last hidden states. Without `every_state`, only the pooled ones may be right."""
    places: Sequence[np.ndarray] | np.ndarray
    """For each sequence, the rows of `states` that hold its tokens."""


def run(backbone: Any, sequences: Sequence[Tokens], pooling: str, every_state: bool = False) -> Pass:
    """Runs the backbone. Sequences that would change each other's states in one batch get separate passes."""
    groups, packed = defaultdict(list), is_packed(backbone)
    unpaddable, switch = backbone.config.model_type in UNPADDABLE, _rope_switch(backbone.config)
    for index, ids in enumerate(sequences):
        groups[len(ids) if unpaddable else switch and len(ids) > switch].append(index)
    parts = ([sequences[index] for index in group] for group in groups.values())
    passes = [
        _run_packed(backbone, part, every_state) if packed else run_padded(backbone, part, pooling) for part in parts
    ]
    if len(passes) == 1:
        return passes[0]
    starts = np.cumsum([0, *(len(one.states) for one in passes[:-1])])
    places = [start + rows for start, one in zip(starts, passes, strict=True) for rows in one.places]
    order = np.argsort(np.concatenate(list(groups.values()))).tolist()
    pooled, states = torch.cat([one.pooled for one in passes]), torch.cat([one.states for one in passes])
    return Pass(pooled[order], states, [places[index] for index in order])


def _run_packed(backbone: Any, sequences: Sequence[Tokens], every_state: bool) -> Pass:
    packing = Packing.of(sequences, device := backbone.device)
    states = backbone(
        input_ids=packing.input_ids,
        position_ids=packing.position_ids,
        attention=packing.everywhere,
        last_attention=packing.everywhere if every_state else packing.at_ends,
    ).last_hidden_state[0]
    return Pass(states.to(device)[packing.ends].float(), states, packing.paths)


def run_padded(backbone: Any, sequences: Sequence[Tokens], pooling: str) -> Pass:
    """The backbone's stock forward pass, on sequences that are padded on the right."""
    device, pad = backbone.device, max(0, getattr(backbone.config.get_text_config(), "pad_token_id", None) or 0)
    input_ids = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True, padding_value=pad).to(device)
    lengths, width = torch.tensor([len(ids) for ids in sequences], device=device), input_ids.shape[1]
    mask = torch.arange(width, device=device) < lengths[:, None]
    inputs = {"input_ids": input_ids, "attention_mask": mask.long()}
    if (separator := getattr(backbone.config, "first_text_ends_at", None)) is not None:
        inputs["token_type_ids"] = ((input_ids == separator).cumsum(1) > (input_ids == separator)).long()
    output = backbone(**inputs)
    if pooling == "classifier":
        return Pass(output.logits.float(), output.logits, np.arange(len(sequences))[:, None])
    states = output.last_hidden_state.to(device)
    if pooling == "last":
        pooled = states[torch.arange(len(lengths)), lengths - 1].float()
    else:
        pooled = states.float().masked_fill(~mask[..., None], 0).sum(1) / lengths[:, None]
    places = [row * width + np.arange(len(ids)) for row, ids in enumerate(sequences)]
    return Pass(pooled, states.flatten(0, 1), places)


def _padded_batches(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Batches the sequences from the longest down, so that no sequence's row is more than a fifth padding."""
    batch: list[int] = []
    for index in sorted(range(len(sequences)), key=lambda index: -len(sequences[index])):
        width = len(sequences[batch[0] if batch else index])
        if batch and (width * (len(batch) + 1) > budget or len(sequences[index]) < 0.8 * width):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
