"""Works out each GPU's peak in a training, and chooses the settings that the user left open so that it fits."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.memory.footprint import Footprint, Unplannable
from openrlhf_purm.memory.gpus import GIB, PROCESS, Gpus, Phases, in_gib, refusal
from openrlhf_purm.memory.zero import Zero
from openrlhf_purm.methods import build_method, resolve_options, uses_language_loss
from openrlhf_purm.model.checkpoint import read_config
from openrlhf_purm.training import launch
from openrlhf_purm.training.config import TrainConfig

log = logging.getLogger(__name__)

TOKENS = (16384, 8192, 4096)
ADVISED_RANK = 32


class Layout(NamedTuple):
    config: TrainConfig
    """The config, with the ZeRO stage, gradient checkpointing and the tokens in a pass filled in."""
    ranks: int
    """The number of DeepSpeed ranks, or 0 to train in this process without DeepSpeed."""
    phases: Phases

    def summary(self) -> dict[str, Any]:
        config = self.config
        return {
            "deepspeed_ranks": self.ranks,
            "zero_stage": config.ds.zero_stage if self.ranks else None,
            "adam_offload": config.ds.adam_offload,
            "gradient_checkpointing": config.model.gradient_checkpointing_enable,
            "batch_tokens": config.train.batch_tokens,
            "peak_gib": in_gib(self.phases),
        }


def lay_out(config: TrainConfig) -> Layout | None:
    """Chooses settings that fit. Returns None if there is no GPU, or the model's memory cannot be estimated."""
    if not (gpus := Gpus.find(config.plan, config.dry_run)):
        return None
    require(
        config.dry_run or launch.launched() or gpus.total <= torch.cuda.device_count(),
        f"this machine has fewer than {gpus.total} GPUs. For several nodes, use the deepspeed launcher",
    )
    try:
        layout = _best(config, gpus)
        if not gpus.hold(layout.phases, share=1):
            raise UserError(refusal(gpus.too_small(layout.phases), _cure(config, gpus)))
    except Unplannable as error:
        log.warning(f"the memory that this training needs is not known, so the sizes are the defaults: {error}")
        return None
    gpus.warn_if_tight(layout.phases)
    log.info(f"planned for GPUs of {gpus.size / GIB:.0f} GiB: {layout.summary()}")
    return layout


def _best(config: TrainConfig, gpus: Gpus) -> Layout:
    """Returns the fastest layout that leaves memory to spare or, if there is none, the one that needs the least."""
    tried = []
    for layout in _layouts(config, gpus):
        if gpus.hold(layout.phases):
            return layout
        tried.append(layout)
    return min(tried, key=lambda layout: max(layout.phases.values()))


def _layouts(config: TrainConfig, gpus: Gpus) -> Iterator[Layout]:
    """Yields the possible layouts, fastest first. A setting that the user gave is the same in all of them."""
    ds, frozen = config.ds, config.rm.freeze_backbone
    count = launch.ranks() if launch.launched() and not config.dry_run else gpus.total
    ranks = max(n for n in range(1, count + 1) if config.train.batch_size % n == 0)
    alone = frozen or (ranks == 1 and not launch.launched() and not ds.adam_offload)
    stages = (2, 3) if ds.zero_stage is None else (ds.zero_stage,)
    engines = [(0, 2, False)] * alone
    engines += (
        [] if frozen else [(ranks, stage, offload) for offload in sorted({ds.adam_offload, True}) for stage in stages]
    )
    recomputes = sorted({config.model.gradient_checkpointing_enable, not frozen})
    budgets = (config.train.batch_tokens,) if config.train.batch_tokens else TOKENS
    for (processes, stage, offload), recompute, tokens in product(engines, recomputes, budgets):
        one = replace(
            config,
            ds=replace(ds, zero_stage=stage, adam_offload=offload),  # type: ignore[arg-type]
            model=replace(config.model, gradient_checkpointing_enable=recompute),
            train=replace(config.train, batch_tokens=tokens),
        )
        yield Layout(one, processes, {phase: PROCESS + size for phase, size in peaks(one, processes).items()})


def _cure(config: TrainConfig, gpus: Gpus) -> str | None:
    smaller = replace(config, ds=replace(config.ds, zero_stage=3), train=replace(config.train, batch_tokens=TOKENS[-1]))
    adapted = replace(smaller, ds=replace(smaller.ds, lora=replace(config.ds.lora, rank=ADVISED_RANK)))
    flags = f"--ds.zero_stage 3 --train.batch_tokens {TOKENS[-1]}"
    cures = {flags: smaller, f"{flags} --ds.lora.rank {ADVISED_RANK}": adapted}
    return next((flags for flags, one in cures.items() if gpus.hold(_best(one, gpus).phases)), None)


def peaks(config: TrainConfig, ranks: int) -> dict[str, float]:
    """Returns the peak bytes of tensors on one device, in each phase."""
    name, rank, exact = config.model.model_name_or_path, config.ds.lora.rank, config.ds.param_dtype == "fp32"
    model, saved = Footprint(name, torch.float32 if exact else torch.bfloat16), read_config(name)
    method = config.rm.method or saved.get("method", "purm")
    options = resolve_options(method, (saved["options"] if method == saved.get("method") else {}) | config.rm.options)
    copies = 1 if config.rm.freeze_backbone else build_method(method, 8, options).backbones
    parameters, max_len = copies * model.parameters, config.data.max_len or saved.get("max_len", 2048)
    budget = config.train.batch_tokens or TOKENS[0]
    # Without DeepSpeed's fp32 copy, weights that are trained are themselves in fp32.
    whole = parameters * (4 if not (ranks or rank or config.rm.freeze_backbone) else model.dtype.itemsize)
    scoring = whole + max(2 * budget, max_len) * model.per_token()
    if config.rm.freeze_backbone:
        return {"scoring": scoring}

    tokens, trained = max(budget, 2 * max_len), copies * model.trained(rank)  # One pair is never split.
    activations = copies * tokens * model.per_token(True, config.model.gradient_checkpointing_enable, rank)
    activations += 0 if rank else model.largest_weight * model.dtype.itemsize  # Its gradient, before that is added up.
    if uses_language_loss(method):
        activations += 2 * model.output_layer + tokens // 2 * model.config.vocab_size * 10
    if ranks:
        zero = Zero(parameters, trained, config.ds.zero_stage or 0, ranks, config.ds.adam_offload)
        training = (zero.weights + zero.optimizer) * (1.25 if exact else 1) + max(
            activations + zero.in_backward, zero.in_step
        )
        if zero.stage == 3:  # The model stays sharded. Rank 0 also holds the embedding of the one that it saves.
            scoring += zero.weights + zero.gathered + 2 * model.largest_weight * model.dtype.itemsize - whole
    else:
        casts = 0 if exact else 2 * trained  # Autocast keeps a 16-bit copy of each weight for the backward pass.
        training = whole + 12 * trained + casts + activations
    return {"training": training, "calibration": scoring}
