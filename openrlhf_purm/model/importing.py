"""Reads reward models that other tools trained, so that they give the scores that they gave there."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from openrlhf_purm.data.chat_templates import choose_template, then
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import require
from openrlhf_purm.model import adapters
from openrlhf_purm.model.backbone import last_layer, load_pretrained, take_last_layer, text_model
from openrlhf_purm.model.checkpoint import find_file, read_config
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.formats import VALUE_HEAD, Format, read_tensors, require_safetensors
from openrlhf_purm.model.forward import is_decoder
from openrlhf_purm.model.runtime import dtype_of
from openrlhf_purm.model.tokenizer import load_tokenizer

_BNRM_NAMES = {"linear_l": "theta_mean", "linear_k": "theta_shape", "linear_kw": "phi_shape"}
_OUTPUT_WEIGHTS = {"first": [1.0, 0.0], "purm": [1.0, 0.0], "log-odds": [-1.0, 1.0]}
"""How each reading of a classifier's two outputs makes a reward of them."""


@dataclass
class Imported:
    backbone: Any
    tokenizer: Any
    pooling: str = "last"
    method: str = "bt"
    options: dict[str, Any] = field(default_factory=dict)
    head: dict[str, Tensor] = field(default_factory=dict)
    bias: float = 0.0
    stock_reward: Callable[[Sample, Tensor], float] | None = None
    """The reward by transformers' own classifier, given a sample and its [1, tokens] ids."""

    @property
    def width(self) -> int:
        return self.head["theta_mean.0.weight" if self.method == "bnrm" else "score.weight"].shape[1]

    @property
    def feature_shift(self) -> Tensor:
        """Our linear heads have no bias, so it becomes a shift s of their input: w·(h − s) = w·h + bias."""
        if not self.bias:
            return torch.zeros(self.width)
        weights = self.head["score.weight"][0]
        return -self.bias * weights / weights.square().sum()


def import_model(name: str, kind: Format, runtime: RuntimeConfig, template: str | None) -> Imported:
    require_safetensors(name)
    base = adapters.base_of(name)
    has_tokenizer = find_file(name, "tokenizer_config.json") or find_file(name, "tokenizer.json")
    tokenizer = load_tokenizer(name if has_tokenizer or not base else base, runtime.trust_remote_code)
    if kind == Format.CLASSIFIER:
        return _classifier(name, base, tokenizer, runtime, template)

    require(is_decoder(read_config(base or name)["model_type"]), f"cannot read {name}: {kind} must be a decoder")
    head, weights = _read_head(name, kind)
    backbone = load_pretrained(base or name, dtype_of(runtime), runtime.trust_remote_code)
    if base:
        adapters.merge_adapter(backbone, name, head)
    model = Imported(text_model(backbone), tokenizer)
    if kind == Format.BNRM:
        _fill_bnrm(model, weights)
    else:
        model.head, model.bias = {"score.weight": weights["weight"]}, float(weights.get("bias", 0))
    choose_template(tokenizer, template or _decoder_template(model, kind, pad_token_id=None))
    return model


def _read_head(name: str, kind: Format) -> tuple[str, dict[str, Tensor]]:
    """The head's name, and its weights by their names inside it."""
    head = "v_head"
    if kind == Format.OPENRLHF:  # Its early releases called the head `value_head`, and did not write that down.
        unnamed = "value_head" if read_tensors(name, r"(^|\.)value_head\.") else "score"
        head = read_config(name).get("value_head_prefix", unnamed)
    tensors = read_tensors(name, VALUE_HEAD if kind == Format.VALUE_HEAD else rf"(^|\.){head}\.")
    weights = {key.rpartition(f"{head}.")[2].removeprefix("summary."): value.float() for key, value in tensors.items()}
    require(
        len(weights.get("weight", ())) == 1 or ("linear_l.2.weight" in weights and "linear_l.4.weight" not in weights),
        f"{name} has no `{head}` weights as {kind} has them. Some tools lose the head when they save a LoRA",
    )
    return head, weights


def _fill_bnrm(model: Imported, weights: dict[str, Tensor]) -> None:
    factors, width = weights["linear_l.2.weight"].shape
    model.method, model.options = "bnrm", {"factors": factors, "mlp_width": width}
    model.head = {"phi_mean": weights["linear_w.weight"][0], "bias": weights["value_bias.bias"].relu()}
    for key, value in weights.items():
        module, _, rest = key.partition(".")
        if module in _BNRM_NAMES:
            model.head[f"{_BNRM_NAMES[module]}.{rest}"] = value


def _classifier(name: str, base: str | None, tokenizer: Any, runtime: RuntimeConfig, template: str | None) -> Imported:
    classifier = _load_classifier(name, base, runtime)
    layer_name, layer = last_layer(classifier)
    mix = _output_weights(name, classifier.config, layer.out_features, runtime.two_outputs)
    weights = layer.weight.detach().float()
    model = Imported(classifier, tokenizer, "classifier", head={"score.weight": (mix @ weights)[None]})
    model.bias = 0.0 if layer.bias is None else float(mix @ layer.bias.detach().float())
    if len(mix) == 2 and runtime.two_outputs == "purm":
        model.method, model.options = "purm", {"bounded": False}
        model.head |= {"spread.weight": weights[1:] / 10, "spread.bias": torch.zeros(1)}

    decoder = is_decoder(classifier.config.model_type)
    if decoder and dict(classifier.named_children()).keys() == {classifier.base_model_prefix, layer_name}:
        model.backbone, model.pooling = text_model(classifier.base_model), "last"
    else:  # It keeps its own pooling.
        take_last_layer(classifier)
    as_pair = not (decoder or template or tokenizer.chat_template)
    if decoder:
        pad_token_id = getattr(classifier.config.get_text_config(), "pad_token_id", None)
        template = template or _decoder_template(model, Format.CLASSIFIER, pad_token_id)
    elif as_pair:
        template = _pair_template(tokenizer)
        if any(tokenizer("a", "a").get("token_type_ids", [])):
            classifier.config.first_text_ends_at = tokenizer.sep_token_id
    choose_template(tokenizer, template)

    def stock_reward(sample: Sample, ids: Tensor) -> float:
        pair = as_pair and tokenizer(sample.prompt[0].content, sample.response, return_tensors="pt").to(ids.device)
        layer.to(ids.device)
        logits = classifier(**pair or {"input_ids": ids}).logits[0]
        return float(mix @ (layer(logits) if model.pooling == "classifier" else logits).float().cpu())

    model.stock_reward = stock_reward
    return model


def _load_classifier(name: str, base: str | None, runtime: RuntimeConfig) -> Any:
    # An adapter's config does not count the outputs, and a whole model's may not.
    heads = read_tensors(name, r"(^|\.)(score|classifier|classifier\.out_proj)\.weight$")
    settings: dict[str, Any] = {"num_labels": len(heads.popitem()[1])} if heads else {}
    arguments = dtype_of(runtime), runtime.trust_remote_code
    if base:
        return adapters.adapted_classifier(name, base, *arguments, **settings)
    return load_pretrained(name, *arguments, AutoModelForSequenceClassification, **settings)


def _output_weights(name: str, config: Any, outputs: int, reading: str | None) -> Tensor:
    """[outputs] The reward is the classifier's outputs, weighted by these."""
    if outputs == 1:
        return torch.ones(1)
    labels = ", ".join(list(config.id2label.values())[:4])
    require(outputs == 2, f"{name} classifies text as {labels}. A reward model has one output")
    require(
        reading,
        f"{name} classifies text as {labels}, and does not say how those two outputs make a reward. Say so with "
        "--reward.two_outputs: `purm` for the PURM authors' mean and spread, `first` for the first output, or "
        "`log-odds` for the second minus the first. Gold has --gold.two_outputs, and `purm train` --model.two_outputs",
    )
    return torch.tensor(_OUTPUT_WEIGHTS[str(reading)])


def _decoder_template(model: Imported, kind: Format, pad_token_id: int | None) -> str:
    """A template that writes the text whose last token the model's own tool reads."""
    tokenizer, own = model.tokenizer, model.tokenizer.chat_template
    choose_template(tokenizer, "question-answer" if model.method == "purm" else None if own else "plain")
    template = tokenizer.chat_template
    if kind == Format.OPENRLHF:  # It drops final newlines, and then ends with a space and EOS unless EOS is there.
        template = then(template, "text.rstrip('\\n')" if own else "text.removesuffix(eos_token)")
        return then(template, "text if text.endswith(eos_token) else text + ' ' + eos_token")
    if model.method == "purm" or not own:  # The tokenizer was called on bare text, so it chose whether to add BOS.
        adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        template = then(template, ("bos_token + " if adds_bos else "") + "text.removeprefix(bos_token or '')")
    if pad_token_id is not None and pad_token_id >= 0:  # transformers reads the last token that is not its pad token.
        template = then(template, f"text.removesuffix({json.dumps(tokenizer.decode([pad_token_id]))})")
    return template


def _pair_template(tokenizer: Any) -> str:
    """An encoder reads the last message and all that came before it as a pair of texts."""
    pair = tokenizer("a", "a", return_special_tokens_mask=True)
    pieces, place = ["", "", ""], 0  # The special tokens before, between and after the texts.
    length = len(tokenizer("a", add_special_tokens=False).input_ids)
    for token, special in zip(tokenizer.convert_ids_to_tokens(pair.input_ids), pair.special_tokens_mask, strict=True):
        pieces[place // length] += token * special
        place += not special
    before, between, after = pieces
    prompt = "{{ messages[:-1] | map(attribute='content') | join('\\n\\n') }}"
    return before + prompt + between + "{{ messages[-1].content }}" + after
