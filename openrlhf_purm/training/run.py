"""From preference files to a calibrated checkpoint."""

import gc
import logging
from contextlib import ExitStack
from typing import Any

import torch
from transformers import set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import RewardModelConfig, check_output, read_config
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.forward import is_packed
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training.config import TrainConfig
from openrlhf_purm.training.frozen import fit_head
from openrlhf_purm.training.launch import is_main_rank, launched
from openrlhf_purm.training.resume import claim_states
from openrlhf_purm.training.states import compute_states

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> RewardModel | None:
    """Trains, calibrates and saves a reward model. Under a launcher, only rank 0 returns it."""
    frozen = config.rm.freeze_backbone
    require(not (frozen and launched()), "--rm.freeze_backbone runs in one process: start it with `purm train`")
    require(launched() or not config.ds.adam_offload, "--ds.adam_offload needs the deepspeed launcher")
    require(config.eval.dataset or config.eval.steps <= 0, "--eval.steps needs --eval.dataset")
    for source in config.data.dataset.split(","):  # A mistake in the data shows before a large model has loaded.
        next(read_pairs(source.strip(), config.data, config.data.dataset_split))
    if config.eval.dataset:
        next(read_pairs(config.eval.dataset, config.data, config.eval.split))
    if is_main_rank():
        check_output(config.ckpt.output_dir, config.ckpt.overwrite or config.ckpt.load_enable)
        claim_states(config.ckpt)

    model = _new_model(config)
    log.info(f"{model.config.method} on {'frozen ' * frozen}{config.model.model_name_or_path}")
    with tokenized(training_pairs(config.data, config.train.seed), model.render) as (data, tally):
        log.info(tally)
        if frozen:
            states = compute_states(model, data, config.rm.feature_cache)
            fit_head(model, states, config.train, config.adam)
        else:
            model = _finetuned(model, data, config)
            if not is_main_rank():
                return None
            chosen = torch.randperm(len(data))[: config.rm.calibration_pairs].sort().values
            states = compute_states(model, data.select(chosen.tolist()))
    model.calibration = states.calibration(model)
    model.save_pretrained(config.ckpt.output_dir, overwrite=True)
    log.info(f"saved {config.ckpt.output_dir}")
    return model


def _new_model(config: TrainConfig) -> RewardModel:
    set_seed(config.train.seed)
    name = config.model.model_name_or_path
    # Small updates vanish in 16-bit weights, so without DeepSpeed's fp32 copy the weights themselves are fp32.
    in_place = not (config.rm.freeze_backbone or config.ds.lora.rank or launched())
    runtime = RuntimeConfig(
        dtype="fp32" if in_place else config.ds.param_dtype,
        batch_tokens=config.train.batch_tokens,
        trust_remote_code=config.model.trust_remote_code,
    )
    if read_config(name).get("model_type") == RewardModelConfig.model_type:
        model = RewardModel.from_pretrained(name, runtime=runtime)
        method = model.config.method
        require(method == config.rm.method, f"{name} has a {method} head, which is kept: pass --rm.method {method}")
    else:
        model = RewardModel.from_backbone(
            name,
            config.rm.method,
            config.rm.options,
            pooling=config.rm.pooling,
            max_len=config.data.max_len,
            chat_template=config.data.tokenizer_chat_template,
            runtime=runtime,
        )
    if config.ds.attn_implementation and not is_packed(model.backbone):
        model.backbone.set_attn_implementation(config.ds.attn_implementation)
    return model


def _finetuned(model: RewardModel, data: Any, config: TrainConfig) -> RewardModel:
    from openrlhf_purm.training.finetune import finetune

    with ExitStack() as stack:
        held_out = None
        if config.eval.dataset and config.eval.steps > 0:
            pairs = read_pairs(config.eval.dataset, config.data, config.eval.split)
            held_out, _ = stack.enter_context(tokenized(pairs, model.render))
        adapters = _add_adapters(model, config)
        weights = finetune(model, data, held_out, config)
    if not is_main_rank():
        return model
    if weights is not None:
        unset_hf_deepspeed_config()
        gc.collect()
        model = _new_model(config)
        adapters = _add_adapters(model, config)
        model.load_state_dict(weights)
    if adapters:
        adapters.merge_and_unload()
    return model.eval()


def _add_adapters(model: RewardModel, config: TrainConfig) -> Any:
    """Puts LoRA adapters into the backbone's own layers, and returns peft's handle on them."""
    lora = config.ds.lora
    if not lora.rank:
        return None
    from peft import LoraConfig, get_peft_model

    targets = "all-linear" if lora.target_modules == ("all-linear",) else list(lora.target_modules)
    settings = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets)
    return get_peft_model(model.backbone, settings)
