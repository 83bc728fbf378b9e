"""Writes a reward model as a plain sequence classifier, which stock OpenRLHF, TRL and vLLM read."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from openrlhf_purm.data.sides import make_sample
from openrlhf_purm.disk import staged
from openrlhf_purm.errors import require
from openrlhf_purm.folders import EXPORT, check, claim
from openrlhf_purm.model.backbone import last_layer
from openrlhf_purm.model.reward_model import RewardModel


@torch.no_grad()
def export(model: RewardModel, folder: Path) -> None:
    """The classifier's output is our standardised reward plus a constant, which its config holds as `mean`."""
    weights, config = model.head.linear_weights(), model.config
    require(
        weights is not None, f"this {config.method} head is not one linear layer, so no sequence classifier equals it"
    )
    require(
        config.pooling != "mean",
        f"this {model.backbone.config.model_type} model averages its states, and a sequence classifier does not",
    )
    assert weights is not None
    if correction := model.correction:
        require(
            not correction.reads_text,
            "this model's repair reads figures of the text, which no sequence classifier can. "
            "Use it through `purm serve`, or train on its labels with `purm train`",
        )
        weights = correction.scale * weights + correction.feature_weights
    check(folder, EXPORT)

    tokenizer = copy.deepcopy(model.tokenizer)
    probe = make_sample("Hi", "Hello")
    (ids,) = model.render([probe])[0].windows
    classifier, layer = _classifier(model)
    if config.pooling == "last":
        classifier.config.get_text_config().pad_token_id = pad_token_id = _pad_token_id(tokenizer, ids[-1])
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_token_id)

    weights = weights / model.feature_scale / (1 if model.calibration is None else model.calibration.reward_std)
    layer.weight = torch.nn.Parameter(weights[None].to(model.backbone.dtype))
    offset = float(model.embed([ids])[0] @ weights) - model.score([probe])[0].mean
    if layer.bias is not None:
        layer.bias, offset = torch.nn.Parameter(layer.weight.new_tensor([-offset])), 0.0
    classifier.config.update({"mean": offset, "std": 1.0})
    with claim(folder, EXPORT), staged(folder) as staging:
        classifier.save_pretrained(staging)
        tokenizer.save_pretrained(staging)


def _classifier(model: RewardModel) -> tuple[Any, torch.nn.Linear]:
    """A stock classifier that shares the backbone's weights, and its last layer, which has no weights yet."""
    settings, family = copy.deepcopy(model.backbone.config), model.backbone.config.model_type
    require(
        type(settings) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        f"transformers has no sequence classifier for {family} models",
    )
    settings.num_labels, settings.problem_type = 1, None
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(settings, attn_implementation="eager")
    name, layer = last_layer(classifier)
    prefix = "" if model.config.pooling == "classifier" else f"{classifier.base_model_prefix}."
    weights = model.backbone.state_dict(prefix=prefix, keep_vars=True)
    missing = classifier.load_state_dict(weights, strict=False, assign=True).missing_keys
    require(
        all(key.startswith(f"{name}.") for key in missing),
        f"transformers' sequence classifier for {family} models has more layers than our head",
    )
    return classifier, layer


def _pad_token_id(tokenizer: Any, last: int) -> int:
    """transformers reads the last token that is not the pad token, so that cannot be the one that ends a sample."""
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.added_tokens_decoder]
    candidates += tokenizer("\0", add_special_tokens=False).input_ids
    return next(token for token in candidates if token not in (None, last))
