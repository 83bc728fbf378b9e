"""Loads the transformers model under a head."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import loading, read_config


def load_tokenizer(name: str, trust_remote_code: bool, **settings: Any) -> Any:
    """Where a vocabulary's file is missing, transformers makes up an empty one."""
    with loading(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, **settings)
    known = set(tokenizer("a b c", add_special_tokens=False).input_ids) - {tokenizer.unk_token_id}
    require(len(known) > 1, f"{name} lacks its tokenizer's files, such as tokenizer.json")
    return tokenizer


def load_pretrained(name: str, dtype: torch.dtype, trust_remote_code: bool, kind: Any = AutoModel) -> Any:
    """Never from a pickle, and never with weights that transformers had to make up."""
    read_config(name)
    with loading(name):
        model, report = kind.from_pretrained(
            name, dtype=dtype, use_safetensors=True, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    missing = sorted(key for key in report["missing_keys"] if kind is not AutoModel or "pooler" not in key)
    require(not missing, f"{name} lacks the weights {', '.join(missing[:3])}")
    require(not model.config.is_encoder_decoder, f"{name} is an encoder–decoder, not a decoder or an encoder")
    return model


def empty_backbone(config: Any, pooling: str) -> Any:
    if pooling != "classifier":
        return AutoModel.from_config(config)
    classifier = AutoModelForSequenceClassification.from_config(config)
    take_last_layer(classifier)
    return classifier


def take_last_layer(classifier: Any) -> nn.Linear:
    """Removes a sequence classifier's last linear layer, so that its `logits` become that layer's input."""
    *_, (name, layer) = (item for item in classifier.named_modules() if isinstance(item[1], nn.Linear))
    classifier.set_submodule(name, nn.Identity())
    return layer


def length_limit(backbone: Any, tokenizer: Any, wanted: int) -> int:
    positions = getattr(backbone.config, "max_position_embeddings", None) or wanted
    # RoBERTa and its kin start counting positions after their padding index.
    reserved = getattr(getattr(backbone.base_model, "embeddings", None), "padding_idx", None)
    return min(wanted, tokenizer.model_max_length, positions - (0 if reserved is None else reserved + 1))
