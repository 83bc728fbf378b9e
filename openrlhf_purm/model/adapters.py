"""Merges another tool's PEFT adapter into its base model."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from openrlhf_purm.disk import read_json
from openrlhf_purm.errors import UserError, first_line, require
from openrlhf_purm.model.backbone import load_pretrained
from openrlhf_purm.model.checkpoint import ADAPTER_FILE, find_file
from openrlhf_purm.model.formats import read_tensors

_CANNOT_MERGE = "the {} adapter in {} cannot be merged into its base model's weights"


def base_of(name: str) -> str | None:
    """The model that `name` is an adapter of, or None if it is a whole model."""
    if not (path := find_file(name, ADAPTER_FILE)):
        return None
    base = read_json(Path(path)).get("base_model_name_or_path")
    require(base, f"the adapter {name} does not name its base model. Set base_model_name_or_path in its {ADAPTER_FILE}")
    return base


def adapted_classifier(name: str, base: str, dtype: torch.dtype, trust_remote_code: bool, **settings: Any) -> Any:
    """Loads a classifier's adapter and merges it. PEFT does both, so all of its options are supported."""
    from peft import PeftConfig, PeftModel

    config = PeftConfig.from_pretrained(name)
    require(not config.is_prompt_learning, _CANNOT_MERGE.format(config.peft_type.value, name))
    require(
        find_file(name, "adapter_model.safetensors"),
        f"{name} has no adapter_model.safetensors, and a pickle is never loaded. Save the adapter as safetensors",
    )
    supplied = [key.removeprefix("base_model.model.").replace(".base_layer", "") for key in read_tensors(name, "")]
    classifier = load_pretrained(
        base, dtype, trust_remote_code, AutoModelForSequenceClassification, supplied, **settings
    )
    try:
        adapted = PeftModel.from_pretrained(classifier, name, torch_device="cpu")
        # Loading it again is the only way to learn which weights were missing.
        report = adapted.load_adapter(name, "default", torch_device="cpu")
    except (RuntimeError, ValueError, KeyError) as error:
        raise UserError(f"the adapter in {name} does not fit its base model {base}: {first_line(error)}") from error
    _require_fit(name, [*report.missing_keys, *report.unexpected_keys])
    return _merged(name, adapted)


def merge_adapter(backbone: Any, name: str, head: str) -> None:
    """Merges an adapter that PEFT cannot load directly, because its tool wrapped the backbone in its own class."""
    from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

    config = PeftConfig.from_pretrained(name)
    others = set(config.modules_to_save or []) - {"score", "classifier", "pre_classifier", "lm_head", head}
    require(not others, f"{name} also trained {', '.join(sorted(others))}. Merge the adapter into its base model first")
    # The wrapper keeps the backbone under its usual name, so a pattern of target modules may begin with that.
    holder = torch.nn.ModuleDict({backbone.base_model_prefix: backbone})
    config.task_type = config.modules_to_save = None
    adapted = get_peft_model(holder, config)
    # The BNRM authors' keys also hold the adapter's name.
    prefix = rf"^(base_model\.model\.)?(pretrained_model\.)?({backbone.base_model_prefix}\.)?"
    state = {
        re.sub(prefix, f"base_model.model.{backbone.base_model_prefix}.", key).replace(".default", ""): value
        for key, value in read_tensors(name, r"lora_|\.bias$").items()
    }
    _require_fit(name, [key for key in set_peft_model_state_dict(adapted, state).missing_keys if "lora_" in key])
    _merged(name, adapted)


def _require_fit(name: str, strays: list[str]) -> None:
    require(not strays, f"the adapter in {name} does not fit its base model. See {', '.join(strays[:2])}")


def _merged(name: str, adapted: Any) -> Any:
    try:
        return adapted.merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError):
        raise UserError(_CANNOT_MERGE.format(adapted.active_peft_config.peft_type.value, name)) from None
