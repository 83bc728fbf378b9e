"""Loads the transformers model under a head."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers import MODEL_MAPPING, AutoModel, AutoModelForSequenceClassification

from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import loading, read_config

_PRETRAINING_PARTS = ("lm_head", "embed_out", "cls", "mtp", "pooler", "position_ids")
"""Weights that a classifier's file may still hold from the model that it was made from."""

_UNSTEADY = {
    **dict.fromkeys(("big_bird", "bigbird_pegasus"), "one short sample permanently turns off its sparse attention"),
    "mra": "its attention returns zeros unless a CUDA kernel is compiled for it",
    "reformer": "its attention depends on random hashes and on the length of the batch",
    "umt5": "in transformers its decoder looks ahead unless the batch is padded",
}


def load_pretrained(
    name: str,
    dtype: torch.dtype,
    trust_remote_code: bool,
    kind: Any = AutoModel,
    supplied: Collection[str] = (),
    **settings: Any,
) -> Any:
    """Loads a model from safetensors. A missing weight is an error, unless it is one that will be `supplied` later."""
    config = read_config(name)
    if reason := _UNSTEADY.get(config.get("model_type", "")):
        require(
            config.get("attention_type") == "original_full",
            f"{name} ({config['model_type']}) is not supported: {reason}, so its scores would not be reproducible",
        )
    with loading(name):
        model, report = kind.from_pretrained(
            name,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **settings,
        )
    missing = sorted(
        key for key in report["missing_keys"] - {*supplied} if kind is not AutoModel or "pooler" not in key
    )
    require(not missing, f"{name} lacks the weights {', '.join(missing[:3])}")
    if kind is not AutoModelForSequenceClassification:
        require(
            not model.config.is_encoder_decoder,
            f"{name} ({model.config.model_type}) is an encoder–decoder. A new head needs a decoder or an encoder",
        )
    elif not supplied:
        unused = sorted(
            key
            for key in report["unexpected_keys"]
            if not key.startswith(f"{model.base_model_prefix}.") and not {*key.split(".")} & {*_PRETRAINING_PARTS}
        )
        require(
            not unused,
            f"{name} has weights that transformers' {type(model).__name__} has no place for: {', '.join(unused[:3])}. "
            "Its head is not the stock one, so its scores would be wrong",
        )
    return model


def text_model(model: Any) -> Any:
    """The language model inside a multimodal one. Any other model is returned as it is."""
    text = model.config.get_text_config()
    if text is model.config or type(text) not in MODEL_MAPPING:
        return model
    return next((part for part in model.modules() if type(part) is MODEL_MAPPING[type(text)]), model)


def state_width(backbone: Any) -> int:
    config = backbone.config.get_text_config()
    # OPT may project its last states to another width.
    return getattr(config, "word_embed_proj_dim", None) or config.hidden_size


def empty_backbone(config: Any, pooling: str) -> Any:
    if pooling != "classifier":
        return AutoModel.from_config(config)
    classifier = AutoModelForSequenceClassification.from_config(config)
    take_last_layer(classifier)
    return classifier


def last_layer(classifier: Any) -> tuple[str, nn.Linear]:
    """The name of a sequence classifier's last linear layer, and the layer."""
    linears = [item for item in classifier.named_modules() if isinstance(item[1], nn.Linear)]
    # XLM-RoBERTa lists its head before its encoder, and Perceiver keeps its head inside.
    return ([item for item in linears if not item[0].startswith(f"{classifier.base_model_prefix}.")] or linears)[-1]


def take_last_layer(classifier: Any) -> nn.Linear:
    """Removes a sequence classifier's last linear layer, so that its `logits` become that layer's input."""
    name, layer = last_layer(classifier)
    classifier.set_submodule(name, nn.Identity())
    return layer


def length_limit(backbone: Any, tokenizer: Any, wanted: int) -> int:
    config = backbone.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or -1
    # RoBERTa and similar models start counting positions after their padding index.
    reserved = getattr(getattr(backbone.base_model, "embeddings", None), "padding_idx", None)
    usable = positions - (0 if reserved is None else reserved + 1) if positions > 0 else wanted
    return min(wanted, tokenizer.model_max_length, usable)
