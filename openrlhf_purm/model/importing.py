"""Reads reward models that other tools trained, so that they rank exactly as they did there."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForSequenceClassification
from transformers.utils import cached_file

from openrlhf_purm.data.rendering import choose_template, then
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.model.backbone import load_pretrained, load_tokenizer, take_last_layer
from openrlhf_purm.model.checkpoint import ADAPTER_FILE, RewardModelConfig, loading, read_config
from openrlhf_purm.model.forward import default_pooling

OURS, CLASSIFIER, OPENRLHF, PURM, BNRM = (
    "ours",
    "a sequence classifier",
    "OpenRLHF's",
    "the PURM authors'",
    "the BNRM authors'",
)
_BNRM_NAMES = {"linear_l": "theta_mean", "linear_k": "theta_shape", "linear_kw": "phi_shape"}


@dataclass
class Imported:
    backbone: Any
    tokenizer: Any
    pooling: str = "last"
    method: str = "bt"
    options: dict[str, Any] = field(default_factory=dict)
    head: dict[str, Tensor] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.head["theta_mean.0.weight" if self.method == "bnrm" else "score.weight"].shape[1]


def identify(name: str, **hub: Any) -> str | None:
    """A checkpoint's format, from its config alone, or None for a model with no reward head."""
    config = read_config(name, **hub)
    if config.get("model_type") == RewardModelConfig.model_type:
        return OURS
    if "vhead_layer_type" in config:
        return BNRM
    if "value_head_prefix" in config or "normalize_reward" in config:
        return OPENRLHF
    if config.get("task_type") == "SEQ_CLS":
        return CLASSIFIER
    if not any(kind.endswith("ForSequenceClassification") for kind in config.get("architectures") or []):
        return None
    labels = list(config.get("id2label", {0: "LABEL_0", 1: "LABEL_1"}).values())
    if len(labels) == 1:
        return CLASSIFIER
    require(
        labels == ["LABEL_0", "LABEL_1"] and default_pooling(config["model_type"]) == "last",
        f"{name} classifies text as {', '.join(labels[:4])}. A reward model has one output",
    )
    return PURM


def check_reward_model(name: str, **hub: Any) -> str:
    if kind := identify(name, **hub):
        return kind
    config = read_config(name, **hub)
    architecture = (config.get("architectures") or [config.get("model_type", "an adapter")])[0]
    raise UserError(f"{name} ({architecture}) has no reward head. Train one on it with `purm train`")


def import_model(name: str, kind: str, dtype: torch.dtype, trust_remote_code: bool, template: str | None) -> Imported:
    config, tokenizer = read_config(name), load_tokenizer(name, trust_remote_code)
    adapter = cached_file(name, ADAPTER_FILE, _raise_exceptions_for_missing_entries=False)
    base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else name
    if default_pooling(read_config(base)["model_type"]) != "last":
        require(
            kind == CLASSIFIER and not adapter, f"cannot read {name}: an encoder must be a whole sequence classifier"
        )
        return _encoder(
            load_pretrained(name, dtype, trust_remote_code, AutoModelForSequenceClassification), tokenizer, template
        )

    head = "v_head" if kind == BNRM else config.get("value_head_prefix", "score")
    tensors = _read_tensors(name, rf"(^|\.)({head}\.|lora_)")
    weights = {key.rpartition(f"{head}.")[2]: value.float() for key, value in tensors.items() if "lora_" not in key}
    require(
        {"weight", "linear_l.2.weight"} & weights.keys() and "linear_l.4.weight" not in weights,
        f"{name} has no `{head}` weights in {kind} format. Some tools lose the head when they save a LoRA",
    )
    model = Imported(load_pretrained(base, dtype, trust_remote_code), tokenizer)
    if adapter:
        _merge_adapter(model.backbone, name, tensors)
    if kind == BNRM:
        _fill_bnrm(model, weights)
    elif len(weights["weight"]) == 2:
        mean, spread = weights["weight"].split(1)
        model.method, model.options = "purm", {"bounded": False}
        model.head = {"score.weight": mean, "spread.weight": spread / 10, "spread.bias": torch.zeros(1)}
    else:
        model.head = {"score.weight": weights["weight"]}
    choose_template(tokenizer, template or _decoder_template(model, kind, config.get("pad_token_id")))
    return model


def _fill_bnrm(model: Imported, weights: dict[str, Tensor]) -> None:
    factors, width = weights["linear_l.2.weight"].shape
    model.method, model.options = "bnrm", {"factors": factors, "mlp_width": width}
    model.head = {"phi_mean": weights["linear_w.weight"][0], "bias": weights["value_bias.bias"].relu()}
    for key, value in weights.items():
        module, _, rest = key.partition(".")
        if module in _BNRM_NAMES:
            model.head[f"{_BNRM_NAMES[module]}.{rest}"] = value


def _decoder_template(model: Imported, kind: str, pad_token_id: int | None) -> str:
    """A template that writes the text whose last token the model's own tool reads."""
    tokenizer, own = model.tokenizer, model.tokenizer.chat_template
    choose_template(tokenizer, "question-answer" if model.method == "purm" else own or "plain")
    template = tokenizer.get_chat_template()
    if kind == OPENRLHF:  # It drops final newlines, and then ends with a space and EOS unless EOS is there.
        template = then(template, "text.rstrip('\\n')" if own else "text.removesuffix(eos_token)")
        return then(template, "text if text.endswith(eos_token) else text + ' ' + eos_token")
    if model.method == "purm" or not own:  # The tokenizer was called on bare text, so it chose whether to add BOS.
        adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        template = then(template, ("bos_token + " if adds_bos else "") + "text.removeprefix(bos_token or '')")
    if kind != BNRM and pad_token_id is not None:  # transformers reads the last token that is not its pad token.
        template = then(template, f"text.removesuffix({json.dumps(tokenizer.decode([pad_token_id]))})")
    return template


def _encoder(classifier: Any, tokenizer: Any, template: str | None) -> Imported:
    """It keeps its own pooling, and reads the prompt and the response as a pair of texts."""
    layer = take_last_layer(classifier)
    pair = tokenizer("a", "a")
    if any(pair.get("token_type_ids", [])):
        classifier.config.first_text_ends_at = tokenizer.sep_token_id
    prompt = "{{ messages[:-1] | map(attribute='content') | join('\\n\\n') }}"
    before, between, after = _pair_frame(pair)
    choose_template(
        tokenizer,
        template or tokenizer.chat_template or before + prompt + between + "{{ messages[-1].content }}" + after,
    )
    return Imported(classifier, tokenizer, "classifier", head={"score.weight": layer.weight.detach().float()})


def _pair_frame(pair: Any) -> list[str]:
    """The special tokens before, between and after two texts."""
    pieces, place = ["", "", ""], 0
    for token, text in zip(pair.tokens(), pair.sequence_ids(), strict=True):
        if text is None:
            pieces[place] += token
        else:
            place = text + 1
    return pieces


def _read_tensors(name: str, pattern: str) -> dict[str, Tensor]:
    def find(file: str) -> str | None:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)

    with loading(name):
        files = [find("adapter_model.safetensors") or find("model.safetensors")]
        if not files[0] and (index := find("model.safetensors.index.json")):
            shards = json.loads(Path(index).read_bytes())["weight_map"]
            files = [find(file) for file in {file for key, file in shards.items() if re.search(pattern, key)}]
        require(all(files), f"{name} has no safetensors weights, and a pickle is never loaded. Save it as safetensors")
        tensors: dict[str, Tensor] = {}
        for file in files:
            with safe_open(file, "pt") as shard:
                tensors |= {key: shard.get_tensor(key) for key in shard.keys() if re.search(pattern, key)}  # noqa: SIM118
    return tensors


def _merge_adapter(backbone: Any, name: str, tensors: dict[str, Tensor]) -> None:
    from peft import LoraConfig, get_peft_model, set_peft_model_state_dict

    config = LoraConfig.from_pretrained(name)
    others = set(config.modules_to_save or []) - {"score", "classifier", "pre_classifier", "v_head"}
    require(not others, f"{name} also trained {', '.join(sorted(others))}. Merge the adapter into its base model first")
    config.task_type = config.modules_to_save = None
    adapted = get_peft_model(backbone, config)
    # Each tool wraps the backbone in its own way, and the BNRM authors' keys also hold the adapter's name.
    prefix = rf"^(base_model\.model\.)?(pretrained_model\.)?({backbone.base_model_prefix}\.)?"
    state = {re.sub(prefix, "base_model.model.", key).replace(".default", ""): value for key, value in tensors.items()}
    report = set_peft_model_state_dict(adapted, {key: value for key, value in state.items() if "lora_" in key})
    require(
        not any("lora_" in key for key in report.missing_keys), f"the adapter in {name} does not fit its base model"
    )
    adapted.merge_and_unload()
