"""From preference files to a calibrated checkpoint."""

import gc
import logging
import random
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import SchedulerType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.selection import training_pairs
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.tokenized import tokenized
from openrlhf_purm.disk import CONFIG_FILE, locked
from openrlhf_purm.errors import require
from openrlhf_purm.methods import uses_language_loss
from openrlhf_purm.model.checkpoint import check_output
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training import launch
from openrlhf_purm.training.calibrate import finish, reference_states
from openrlhf_purm.training.config import EvalConfig, TrainConfig
from openrlhf_purm.training.frozen import fit_head
from openrlhf_purm.training.new_model import new_model
from openrlhf_purm.training.resume import claim_output
from openrlhf_purm.training.states import compute_states

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> RewardModel | None:
    """Trains, calibrates and saves a reward model. Under a launcher, only rank 0 returns it."""
    _check(config)
    launch.join()
    check_output(config.ckpt.output_dir, overwrite=True)
    with locked(config.ckpt.output_dir) if launch.is_main_rank() else nullcontext():
        return _train(config)


def _train(config: TrainConfig) -> RewardModel | None:
    if launch.launched() and not torch.cuda.is_available() and config.ds.param_dtype in ("bf16", "fp16"):
        log.warning(f"on a CPU, DeepSpeed trains in fp32 and not in {config.ds.param_dtype}")
        config = replace(config, ds=replace(config.ds, param_dtype="fp32"))
    resume = launch.gather(launch.is_main_rank() and claim_output(config))[0]
    config = replace(config, ckpt=replace(config.ckpt, load_enable=resume))
    model, tally = new_model(config), Tally()
    method, frozen = model.config.method, config.rm.freeze_backbone
    log.info(f"{method} on {'frozen ' * frozen}{config.model.model_name_or_path}")
    if frozen and uses_language_loss(method):
        log.info("GRM's loss acts on the backbone, so on a frozen one it does nothing")
    pairs = model.head.augment(training_pairs(config.data, config.train.seed, tally), random.Random(config.train.seed))
    data = tokenized(pairs, model.render, tally, starts=uses_language_loss(method))
    log.info(tally)
    require(
        not model.head.needs_margin or data.data["margin"].to_numpy().any(),
        f"{method} needs ratings or a `margin` column, and the data has neither. Name one with --data.margin_key",
    )
    if frozen:
        states = compute_states(model, data, config.rm.feature_cache)
        fit_head(model, states, config.train, config.adam)
        states = states.original()
    else:
        model = _finetuned(model, data, config)
        if not launch.is_main_rank():
            return None
        states = reference_states(model, data, config.rm.calibration_pairs)
    finish(model, states)
    model.save_pretrained(config.ckpt.output_dir, overwrite=True)
    log.info(f"saved {config.ckpt.output_dir}")
    return model


def _check(config: TrainConfig) -> None:
    """Finds what mistakes it can before a large model has loaded."""
    launched, frozen = launch.launched(), config.rm.freeze_backbone
    require(not (frozen and launched), "--rm.freeze_backbone runs in one process: start it with `purm train`")
    require(launched or not config.ds.adam_offload, "--ds.adam_offload needs the deepspeed launcher")
    require(config.eval.dataset or config.eval.steps <= 0, "--eval.steps needs --eval.dataset")
    require(
        not (config.model.margin_loss_enable and config.rm.method not in (None, "margin")),
        f"--model.margin_loss_enable means --rm.method margin, not {config.rm.method}",
    )
    schedules = [schedule.value for schedule in SchedulerType]
    require(config.lr_scheduler in schedules, f"--lr_scheduler must be one of: {', '.join(schedules)}")
    finetuning_only = {
        "--ds.lora.rank": config.ds.lora.rank,
        "--ckpt.save_steps": config.ckpt.save_steps > 0,
        "--eval.steps": config.eval.steps > 0,
        "--logger.tensorboard_dir": config.logger.tensorboard_dir,
        "--logger.wandb.key": config.logger.wandb.key,
    }
    if frozen and (unused := ", ".join(flag for flag, given in finetuning_only.items() if given)):
        log.warning(f"the backbone is frozen, so there is no use for {unused}")
    if config.rm.feature_cache and not frozen:
        log.warning("there is no use for --rm.feature_cache without --rm.freeze_backbone")
    for source in split_sources(config.data.dataset):
        next(read_pairs(source, config.data, config.data.dataset_split))
    if config.eval.dataset:
        next(read_pairs(config.eval.dataset, config.data, config.eval.split))


def _finetuned(model: RewardModel, data: Any, config: TrainConfig) -> RewardModel:
    from openrlhf_purm.training.finetune import add_adapters, finetune

    if teacher := model.head.teacher:
        model, data, config = _taught(model.cpu(), teacher, data, config)
    held_out = None
    if config.eval.dataset and config.eval.steps > 0:
        pairs = read_pairs(config.eval.dataset, config.data, config.eval.split)
        held_out = tokenized(pairs, model.render, starts=uses_language_loss(model.config.method))
    adapters = add_adapters(model, config.ds.lora)
    weights = finetune(model, data, held_out, config)
    unset_hf_deepspeed_config()
    if not launch.is_main_rank():
        return model
    if weights is not None:
        gc.collect()
        model = new_model(config)
        adapters = add_adapters(model, config.ds.lora)
        model.load_state_dict(weights)
    for adapter in adapters:
        adapter.merge_and_unload()
    return model.eval()


def _taught(model: RewardModel, method: str, data: Any, config: TrainConfig) -> tuple[RewardModel, Any, TrainConfig]:
    """Trains the teacher into the output folder. The student starts from its backbone, with its p as each target."""
    folder = config.ckpt.output_dir / "teacher"
    if not (config.ckpt.load_enable and (folder / CONFIG_FILE).exists()):
        checkpoints = replace(config.ckpt, output_dir=folder, path=config.ckpt.states / "teacher")
        train(replace(config, rm=replace(config.rm, method=method, options={}), ckpt=checkpoints, eval=EvalConfig()))
    launch.barrier()
    config = replace(config, model=replace(config.model, model_name_or_path=str(folder)))
    teacher = new_model(replace(config, rm=replace(config.rm, method=method, options={})))
    share = compute_states(teacher, data.shard(launch.ranks(), launch.rank(), contiguous=True))
    targets = np.concatenate(launch.gather(share.log_probs(teacher).exp().numpy()))
    del teacher
    config = replace(config, rm=replace(config.rm, method=model.config.method))
    return new_model(config), data.remove_columns("target").add_column("target", targets), config
