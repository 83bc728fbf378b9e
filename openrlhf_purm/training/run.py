"""`purm train`: checks the flags, claims the folder, fits a model and saves it."""

import logging

import torch
from transformers import SchedulerType

from openrlhf_purm.data.files import split_sources
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.errors import require
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training import launch
from openrlhf_purm.training.config import TrainConfig
from openrlhf_purm.training.fit import fit_and_save

log = logging.getLogger(__name__)


def train(config: TrainConfig) -> RewardModel | None:
    """Under a launcher, only rank 0 returns the model."""
    launch.join()
    return fit_and_save(config, PairSource.for_training(config.data, config.train.seed))


def check(config: TrainConfig) -> None:
    """Checks the flags and the first row of each file, so that mistakes show before a large model has loaded."""
    launched, frozen = launch.launched(), config.rm.freeze_backbone
    require(not (frozen and launched), "--rm.freeze_backbone runs in one process: start it with `purm train`")
    has_gpu = torch.cuda.is_available() or config.plan.given
    require(
        launched or has_gpu or not config.ds.adam_offload, "--ds.adam_offload needs a GPU or the deepspeed launcher"
    )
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
