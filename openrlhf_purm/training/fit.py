"""Fits a reward model to pairs, and calibrates it."""

import gc
import logging
import random
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from openrlhf_purm import fingerprints
from openrlhf_purm.data.layouts import read_pairs
from openrlhf_purm.data.sources import PairSource
from openrlhf_purm.data.tally import Tally
from openrlhf_purm.data.tokenized import digest, tokenized
from openrlhf_purm.disk import CONFIG_FILE
from openrlhf_purm.errors import require
from openrlhf_purm.folders import claim_model
from openrlhf_purm.methods import uses_language_loss
from openrlhf_purm.model.card import public_name
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.training import launch, resume
from openrlhf_purm.training.calibrate import finish, record_data, reference_states
from openrlhf_purm.training.config import EvalConfig, TrainConfig
from openrlhf_purm.training.frozen import fit_head
from openrlhf_purm.training.held_out import HeldOut, set_aside
from openrlhf_purm.training.new_model import new_model
from openrlhf_purm.training.states import PairStates, compute_states

log = logging.getLogger(__name__)


def fit_and_save(config: TrainConfig, source: PairSource) -> RewardModel | None:
    """Rank 0 owns the output folder from before the model loads until it is saved."""
    ckpt, main = config.ckpt, launch.is_main_rank()
    replaces = main and (resume.may_resume(config) or ckpt.overwrite)
    with claim_model(ckpt.output_dir, replaces, "--ckpt.overwrite", source.names) if main else nullcontext():
        if model := fit(config, source):
            model.save_pretrained(ckpt.output_dir, overwrite=True)
            log.info(f"saved {ckpt.output_dir}")
    return model


def fit(config: TrainConfig, source: PairSource) -> RewardModel | None:
    """Under a launcher, only rank 0 gets the model."""
    if launch.launched() and not torch.cuda.is_available() and config.ds.param_dtype in ("bf16", "fp16"):
        log.warning(f"on a CPU, DeepSpeed trains in fp32 and not in {config.ds.param_dtype}")
        config = replace(config, ds=replace(config.ds, param_dtype="fp32"))
    model, tally, base = new_model(config), Tally(), config.model.model_name_or_path
    method, frozen = model.config.method, config.rm.freeze_backbone
    log.info(f"training the method {method} on {'frozen ' * frozen}{base}")
    if frozen and uses_language_loss(method):
        log.info("GRM's loss acts on the backbone, so on a frozen one it does nothing")
    pairs = model.head.augment(source.read(tally), random.Random(config.train.seed))
    data = tokenized(pairs, model.render, tally, starts=uses_language_loss(method))
    log.info(tally)
    require(
        not model.head.needs_margin or data.data["margin"].to_numpy().any(),
        f"{method} needs ratings or a `margin` column, and the data has neither. Name one with --data.margin_key",
    )
    contents = {"set of pairs (the data has changed)": digest(data), "starting model": fingerprints.of_model(base)}
    resumes = launch.gather(launch.is_main_rank() and resume.begin(config, contents))[0]
    config, trained_on = replace(config, ckpt=replace(config.ckpt, load_enable=resumes)), tally.kept
    if frozen:
        states = compute_states(model, data, config.rm.feature_cache)
        held_out = fit_head(model, states, config.train, config.adam, cross_validate=bool(config.eval.share))
        states = states.original()
    else:
        data, aside = set_aside(data, resume.share_held_out(config))
        if aside:
            log.info(f"{len(aside):,} pairs are held out to measure the model on (--eval.hold_out)")
            trained_on -= len(aside)
        model, states, test = _finetuned(model, data, aside, config, source)
        if not launch.is_main_rank():
            return None
        held_out = None
    finish(model, states)
    model.facts = {"base": public_name(base)}
    if not frozen and test:
        held_out = HeldOut(test, test.log_probs(model))
    if held_out:
        model.facts["held_out"] = held_out.figures("cross-validation" if frozen else "a part of the data")
    record_data(model, states, "Trained on", source, trained_on)
    return model


def _finetuned(
    model: RewardModel, data: Any, aside: Any, config: TrainConfig, source: PairSource
) -> tuple[RewardModel, PairStates, PairStates | None]:
    """Returns the trained model, and its states for the calibration pairs and for the pairs that were set `aside`."""
    from openrlhf_purm.training.finetune import add_adapters, finetune

    if teacher := model.head.teacher:
        model, data, config = _taught(model.cpu(), teacher, data, config, source)
    held_out = None
    if config.eval.dataset and config.eval.steps > 0:
        pairs = read_pairs(config.eval.dataset, config.data, config.eval.split)
        held_out = tokenized(pairs, model.render, starts=uses_language_loss(model.config.method))
    adapters = add_adapters(model, config.ds.lora)
    weights = finetune(model, data, held_out, config)
    unset_hf_deepspeed_config()
    gc.collect()  # This frees the optimizer.
    if weights is None:
        _merge(adapters)
        model.head.float()  # DeepSpeed casts it to the backbone's type.
    states = reference_states(model.eval(), data, config.rm.calibration_pairs)
    test = compute_states(model, aside) if aside else None
    if weights:  # Only rank 0 puts a sharded model together, and it does so in CPU memory.
        model = new_model(config)
        adapters = add_adapters(model, config.ds.lora)
        model.load_state_dict(weights)
        _merge(adapters)
    return model.eval(), states, test


def _merge(adapters: list[Any]) -> None:
    for adapter in adapters:
        adapter.merge_and_unload()


def _taught(
    model: RewardModel, method: str, data: Any, config: TrainConfig, source: PairSource
) -> tuple[RewardModel, Any, TrainConfig]:
    """Trains the teacher. The student starts from its backbone, and has its preference probabilities as targets."""
    folder = config.ckpt.output_dir / "teacher"
    if not (config.ckpt.load_enable and (folder / CONFIG_FILE).exists()):
        checkpoints = replace(config.ckpt, output_dir=folder, path=config.ckpt.states / "teacher")
        teaching = replace(
            config,
            rm=replace(config.rm, method=method, options={}),
            ckpt=checkpoints,
            eval=EvalConfig(hold_out=config.eval.share),
        )
        fit_and_save(teaching, source)
    launch.barrier()
    config = replace(config, model=replace(config.model, model_name_or_path=str(folder)))
    teacher = new_model(replace(config, rm=replace(config.rm, method=method, options={})))
    targets = compute_states(teacher, data).log_probs(teacher).exp().numpy()
    del teacher
    config = replace(config, rm=replace(config.rm, method=model.config.method))
    return new_model(config), data.remove_columns("target").add_column("target", targets), config
