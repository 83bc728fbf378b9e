"""Writes a reward model as a plain sequence classifier, which stock OpenRLHF, TRL and vLLM read."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from openrlhf_purm.data.dialects import make_sample
from openrlhf_purm.disk import CONFIG_FILE, staged
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import check_output
from openrlhf_purm.model.reward_model import RewardModel


@torch.no_grad()
def export(model: RewardModel, folder: Path) -> None:
    """The classifier's output is our standardised reward plus a constant, which its config holds as `mean`."""
    weights, config = model.head.linear_weights(), model.config
    require(
        weights is not None, f"this {config.method} head is not one linear layer, so no sequence classifier equals it"
    )
    require(
        config.pooling == "last",
        f"a sequence classifier reads a decoder's last token, and this model's pooling is {config.pooling}",
    )
    assert weights is not None
    require(not (folder / CONFIG_FILE).exists(), f"{folder} already holds a model. Choose another --out")
    check_output(folder, overwrite=False)

    tokenizer, settings = copy.deepcopy(model.tokenizer), copy.deepcopy(model.backbone.config)
    probe = make_sample("Hi", "Hello")
    (ids,) = model.render([probe])[0].windows
    settings.num_labels, settings.pad_token_id = 1, _pad_token_id(tokenizer, ids[-1])
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(settings.pad_token_id)
    with torch.device("meta"):
        classifier = AutoModelForSequenceClassification.from_config(settings, attn_implementation="eager")
    setattr(classifier, classifier.base_model_prefix, model.backbone)

    weights = weights / model.feature_scale / (1 if model.calibration is None else model.calibration.reward_std)
    classifier.score.weight = torch.nn.Parameter(weights[None].to(model.backbone.dtype))
    offset = float(model.embed([ids])[0] @ weights) - model.score([probe])[0].mean
    classifier.config.update({"mean": offset, "std": 1.0})
    with staged(folder) as staging:
        classifier.save_pretrained(staging)
        tokenizer.save_pretrained(staging)


def _pad_token_id(tokenizer: Any, last: int) -> int:
    """transformers reads the last token that is not the pad token, so that cannot be the one that ends a sample."""
    candidates = [tokenizer.pad_token_id, tokenizer.unk_token_id, *tokenizer.added_tokens_decoder]
    candidates += tokenizer("\0", add_special_tokens=False).input_ids
    return next(token for token in candidates if token not in (None, last))
