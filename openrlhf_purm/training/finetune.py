"""Trains backbone and head together with transformers' Trainer, alone or under DeepSpeed."""

import logging
import os
from contextlib import nullcontext
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_callback import PrinterCallback, TrainerCallback

from openrlhf_purm.chunks import even_parts
from openrlhf_purm.data.rendering import shared_length
from openrlhf_purm.disk import PAUSE_FILE
from openrlhf_purm.errors import Paused, UserError, first_line, require
from openrlhf_purm.model.forward import is_packed
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.onednn import fast_linears
from openrlhf_purm.training import launch, zero3
from openrlhf_purm.training.config import LoraConfig, TrainConfig
from openrlhf_purm.training.objective import Objective, Others, Rows
from openrlhf_purm.training.resume import SAVED, latest_state, tidy

log = logging.getLogger(__name__)

FEW_STEPS = 10
_OUT_OF_MEMORY = (
    "out of memory. Lower --train.batch_tokens or --data.max_len, or add --model.gradient_checkpointing_enable"
)


class PairTrainer(Trainer):
    """Splits each step's pairs into passes by token budget, and accumulates their gradients."""

    micro_batch_size: int | None = None

    def training_step(self, model: nn.Module, inputs: dict[str, Rows], num_items_in_batch: None = None) -> Tensor:
        """Repeats a step in smaller passes if it runs out of memory. Not under DeepSpeed, whose ranks would hang."""
        while True:
            passes = self._passes(model, inputs["rows"])
            try:
                return self._accumulate(model, passes)
            except torch.OutOfMemoryError:
                if launch.launched() or len(passes) == len(inputs["rows"]):
                    raise UserError(_OUT_OF_MEMORY) from None
            model.zero_grad()
            self.model.model.batch_tokens = tokens = max(1, self.model.model.token_budget // 2)
            log.warning(f"out of memory, so a pass now has at most {tokens:,} tokens (--train.batch_tokens)")

    def _accumulate(self, model: nn.Module, passes: list[dict[str, Any]]) -> Tensor:
        loss = torch.zeros((), device=self.args.device)
        for number, inputs in enumerate(passes, 1):
            self.accelerator.gradient_state._set_sync_gradients(number == len(passes))
            loss += super().training_step(model, inputs)
        return loss

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: dict[str, Rows], *_: Any, **__: Any) -> tuple[Any, ...]:
        return sum(self.compute_loss(model, one_pass) for one_pass in self._passes(model, inputs["rows"])), None, None

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs  # Lists of token ids: the forward pass makes its own tensors.

    def _passes(self, wrapped: nn.Module, rows: Rows) -> list[dict[str, Any]]:
        model = self.model.model
        packed = is_packed(model.backbone)
        rows = sorted(rows, key=lambda row: row["chosen"] if packed else -_tokens(row, packed))
        parts = even_parts([_tokens(row, packed) for row in rows], model.token_budget, self.micro_batch_size)
        groups = [rows[part] for part in parts]
        passes: list[dict[str, Any]] = [{"rows": group, "weight": len(group) / len(rows)} for group in groups]
        # ZeRO communicates in every pass, so a rank with fewer passes than the others adds some with a weight of 0.
        most = int(self.accelerator.gather(torch.tensor([len(passes)], device=self.args.device)).max())
        passes += [{"rows": groups[-1][-1:], "weight": 0.0}] * (most - len(passes))
        return (
            self._with_others(wrapped, passes) if self.model.needs_whole_step and most * launch.ranks() > 1 else passes
        )

    @torch.no_grad()
    def _with_others(self, wrapped: nn.Module, passes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Gives each pass the states of all the step's other pairs, for the cost of one more forward pass."""
        states = [wrapped(rows=one["rows"], weight=None)["hidden"].cpu() for one in passes]
        own = {(launch.rank(), n): Others(one["rows"], states[n]) for n, one in enumerate(passes) if one["weight"]}
        step = {key: part for parts in launch.gather(own) for key, part in parts.items()}
        for key in own:
            rest = [part for other, part in step.items() if other != key]
            others = Others([row for part in rest for row in part.rows], torch.cat([part.hidden for part in rest]))
            passes[key[1]] = passes[key[1]] | {"others": others}
        return passes


def _tokens(row: dict[str, Any], packed: bool) -> int:
    chosen, rejected = row["chosen"], row["rejected"]
    return (
        len(chosen) + len(rejected) - shared_length(chosen, rejected) if packed else 2 * max(len(chosen), len(rejected))
    )


class Reporter(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if figures := ", ".join(f"{key} {logs[key]:.4g}" for key in ("loss", "eval_loss", "grad_norm") if key in logs):
            log.info(f"step {state.global_step}/{state.max_steps}: {figures}")

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        launch.barrier()
        if state.is_world_process_zero:
            Path(args.output_dir, f"checkpoint-{state.global_step}", SAVED).touch()


class Pauser(TrainerCallback):
    """Saves and stops at the end of the step in which a file appears."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.paused = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps and any(launch.gather(self.file.exists())):
            self.paused = control.should_save = control.should_training_stop = True


def finetune(model: RewardModel, data: Any, held_out: Any, config: TrainConfig) -> dict[str, Tensor] | None:
    """Trains `model` in place. ZeRO-3 leaves it sharded, and then rank 0 is returned the whole weights, on the CPU."""
    for backbone in model.backbones if config.model.gradient_checkpointing_enable else ():
        recompute_layers(backbone, config.model.gradient_checkpointing_reentrant)
    steps = (config.train.max_epochs or 1) * ceil(len(data) / config.train.batch_size)
    if steps < FEW_STEPS:
        log.warning(
            f"so few pairs make only {steps} of the optimizer's steps. "
            "Lower --train.batch_size, raise --train.max_epochs, or pass --rm.freeze_backbone"
        )
    if steps == 1:  # A warm-up's first step has a rate of 0.
        config = replace(config, lr_warmup_ratio=0)
    pauser = Pauser(config.ckpt.output_dir / PAUSE_FILE)
    objective, arguments = Objective(model, config.model.model_name_or_path), _arguments(config, model.device)
    if sharded := launch.launched() and config.ds.zero_stage == 3:
        zero3.partition(objective, launch.deepspeed_config(config.ds)["zero_optimization"], model.backbone.dtype)
    trainer = PairTrainer(
        objective,
        arguments,
        data_collator=_collate,
        train_dataset=data,
        eval_dataset=held_out,
        callbacks=[Reporter(), pauser],
    )
    trainer.micro_batch_size = config.train.micro_batch_size
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=latest_state(config.ckpt))
    if pauser.paused:
        launch.barrier()  # The launcher kills every rank once one has exited.
        raise Paused(trainer.state.global_step)
    if launch.is_main_rank():
        tidy(config.ckpt)
    if not trainer.is_deepspeed_enabled:
        return None
    log.info(
        f"DeepSpeed trained with ZeRO-{trainer.deepspeed.zero_optimization_stage()} on {trainer.args.world_size} ranks"
    )
    weights = (trainer.accelerator.get_state_dict(trainer.deepspeed) or {}) if sharded else {}
    trainer.deepspeed.destroy()
    own = {name.removeprefix("model."): tensor for name, tensor in weights.items() if name.startswith("model.")}
    return own if sharded else None


def add_adapters(model: RewardModel, lora: LoraConfig) -> list[Any]:
    """Puts LoRA adapters into the backbones' own layers, and returns peft's handles on them."""
    if not lora.rank:
        return []
    import peft

    targets = "all-linear" if lora.target_modules == ("all-linear",) else list(lora.target_modules)
    settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "target_modules": targets}
    try:
        return [peft.get_peft_model(backbone, peft.LoraConfig(**settings)) for backbone in model.backbones]
    except ValueError as error:
        raise UserError(f"--ds.lora.target_modules: {first_line(error)}") from None


def recompute_layers(backbone: Any, reentrant: bool) -> None:
    """Turns on gradient checkpointing. The recomputation must use the same kernels, to save the same tensors."""
    same_kernels = {} if reentrant else {"context_fn": lambda: (nullcontext(), fast_linears(backbone))}
    backbone.gradient_checkpointing_enable({"use_reentrant": reentrant} | same_kernels)
    backbone.enable_input_require_grads()


def _collate(rows: Rows) -> dict[str, Rows]:
    return {"rows": rows}


def _arguments(config: TrainConfig, device: torch.device) -> TrainingArguments:
    ranks = launch.ranks()
    require(config.train.batch_size % ranks == 0, f"--train.batch_size must be a multiple of the {ranks} ranks")
    dtype = config.ds.param_dtype.replace("auto", "fp32" if device.type == "cpu" else "bf16")
    arguments = TrainingArguments(
        output_dir=str(config.ckpt.states),
        per_device_train_batch_size=config.train.batch_size // ranks,
        per_device_eval_batch_size=config.train.batch_size // ranks,
        num_train_epochs=config.train.max_epochs or 1,
        learning_rate=config.adam.lr or 9e-6,
        adam_beta1=config.adam.betas[0],
        adam_beta2=config.adam.betas[1],
        adam_epsilon=config.adam.eps,
        weight_decay=config.adam.weight_decay,
        max_grad_norm=config.max_norm,
        lr_scheduler_type=config.lr_scheduler,
        lr_scheduler_kwargs={"min_lr_rate": config.min_lr_ratio} if "min_lr" in config.lr_scheduler else {},
        warmup_steps=config.lr_warmup_ratio,
        bf16=dtype == "bf16",
        fp16=dtype == "fp16",
        seed=config.train.seed,
        full_determinism=config.train.full_determinism_enable,
        deepspeed=launch.deepspeed_config(config.ds) if launch.launched() else None,
        use_cpu=device.type == "cpu" and not launch.launched(),  # It would silently skip DeepSpeed.
        save_strategy="steps" if config.ckpt.save_steps > 0 else "no",
        save_steps=max(1, config.ckpt.save_steps),
        save_total_limit=config.ckpt.max_num,
        eval_strategy="steps" if config.eval.steps > 0 else "no",
        eval_steps=max(1, config.eval.steps),
        logging_steps=config.logger.logging_steps,
        logging_nan_inf_filter=False,
        report_to=_trackers(config),
        run_name=config.logger.wandb.run_name,
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        dataloader_num_workers=config.data.dataloader_num_workers,
    )
    launch.count_ranks(arguments.distributed_state)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # Several GPUs are DeepSpeed's job: DataParallel cannot split rows.
    return arguments


def _trackers(config: TrainConfig) -> list[str]:
    """The Trainer's trackers read their settings from the environment."""
    wandb, folder = config.logger.wandb, config.logger.tensorboard_dir
    settings = {
        "TENSORBOARD_LOGGING_DIR": folder and str(folder),
        "WANDB_API_KEY": None if str(wandb.key).lower() == "true" else wandb.key,
        "WANDB_ENTITY": wandb.org,
        "WANDB_RUN_GROUP": wandb.group,
        "WANDB_PROJECT": wandb.project,
    }
    os.environ.update({name: value for name, value in settings.items() if value})
    return [name for name, wanted in {"tensorboard": folder, "wandb": wandb.key}.items() if wanted]
