"""Tells which tool wrote a reward model, from its config and the names of its weights."""

import json
import re
from enum import StrEnum
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.model.checkpoint import RewardModelConfig, find_file, loading, read_config


class Format(StrEnum):
    OURS = "our own format"
    CLASSIFIER = "a sequence classifier"
    OPENRLHF = "an OpenRLHF reward model"
    VALUE_HEAD = "a language model with a value head"
    BNRM = "a model in the BNRM authors' format"


VALUE_HEAD = r"(^|\.)v_head\.(summary\.)?(weight|bias)$"
"""The head that TRL and LLaMA-Factory put on a language model."""


def identify(name: str, **hub: Any) -> Format | None:
    """Returns the model's format, or None if it has no reward head."""
    config = read_config(name, **hub)
    architectures = config.get("architectures") or []
    if config.get("model_type") == RewardModelConfig.model_type:
        return Format.OURS
    if "vhead_layer_type" in config:
        return Format.BNRM
    if "value_head_prefix" in config or "normalize_reward" in config:
        return Format.OPENRLHF
    if config.get("task_type") == "SEQ_CLS" or any(
        kind.endswith("ForSequenceClassification") for kind in architectures
    ):
        labels = list(config.get("id2label", {}).values())
        require(len(labels) <= 2, f"{name} classifies text as {', '.join(labels[:4])}. A reward model has one output")
        return Format.CLASSIFIER
    if find_file(name, "value_head.bin", **hub) and not find_file(name, "value_head.safetensors", **hub):
        raise UserError(f"{name} has its head in value_head.bin, and a pickle is never loaded. Save it as safetensors")
    if _files_with(name, VALUE_HEAD, **hub):
        return Format.VALUE_HEAD
    own = next((kind for kind in architectures if re.search("Reward|Regression|Score|ValueHead", kind)), None)
    require(
        not own,
        f"{name} ({own}) computes its reward in code of its own, which openrlhf-purm cannot read. "
        "It can still be gold: call it from a Python file that defines `score(samples)`",
    )
    return None


def check_reward_model(name: str, **hub: Any) -> Format:
    if kind := identify(name, **hub):
        return kind
    config = read_config(name, **hub)
    architecture = (config.get("architectures") or [config.get("model_type", "an adapter")])[0]
    raise UserError(f"{name} ({architecture}) has no reward head. Train one on it with `purm train`")


def read_tensors(name: str, pattern: str) -> dict[str, Tensor]:
    """The weights whose names match `pattern`, without loading the others."""
    tensors: dict[str, Tensor] = {}
    for file in _files_with(name, pattern):
        with loading(name), safe_open(find_file(name, file), "pt") as shard:
            tensors |= {key: shard.get_tensor(key) for key in shard.keys() if re.search(pattern, key)}  # noqa: SIM118
    return tensors


def require_safetensors(name: str) -> None:
    require(
        _files_with(name, ""),
        f"{name} has no safetensors weights, and a pickle is never loaded. Save it as safetensors",
    )


def _files_with(name: str, pattern: str, **hub: Any) -> list[str]:
    """The files that hold a weight whose name matches. Where two hold the same weight, the later one's is the newer."""
    homes: list[tuple[str, str]] = []
    with loading(name):
        if index := find_file(name, "model.safetensors.index.json", **hub):
            homes += json.loads(Path(index).read_bytes())["weight_map"].items()
        for file in ("model.safetensors", "adapter_model.safetensors", "value_head.safetensors"):
            if path := find_file(name, file, **hub):
                with safe_open(path, "pt") as weights:
                    homes += [(key, file) for key in weights.keys()]  # noqa: SIM118
    return list(dict.fromkeys(file for key, file in homes if re.search(pattern, key)))
