"""The states that a training leaves, and what a new one may do with them."""

import json
import shutil

from openrlhf_purm.disk import PAUSE_FILE, read_json, write_text
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import check_output
from openrlhf_purm.training.config import CheckpointConfig, TrainConfig

_RECORD = "settings.json"
SAVED = "saved"
"""A file that appears in a state once every rank has finished writing it."""


def claim_output(config: TrainConfig) -> bool:
    """Whether to resume. Another run's model or states are refused, unless the user gave them up."""
    ckpt, settings = config.ckpt, _settings(config)
    record = ckpt.states / _RECORD
    states = [*ckpt.states.glob("checkpoint-*"), *ckpt.states.glob("teacher/checkpoint-*")]
    wanted = states and (ckpt.load_enable or not ckpt.overwrite)
    earlier = read_json(record) if wanted and record.exists() else {}
    resume = bool(ckpt.load_enable and states and earlier == settings)
    if states and not resume:
        changed = ", ".join(f"--{flag}" for flag in settings if earlier.get(flag) != settings[flag])
        cure = (
            f" with another {changed}. Choose another folder" if changed else ". Pass --ckpt.load_enable to resume it"
        )
        require(ckpt.overwrite, f"{ckpt.states} holds another run{cure}, or pass --ckpt.overwrite")
    check_output(ckpt.output_dir, ckpt.overwrite or resume)
    for state in [] if resume else states:
        shutil.rmtree(state)
    (ckpt.output_dir / PAUSE_FILE).unlink(missing_ok=True)
    if not config.rm.freeze_backbone:  # Even with no --ckpt.save_steps, a pause leaves a state.
        write_text(record, json.dumps(settings))
    return resume


def tidy(config: CheckpointConfig) -> None:
    """Removes the folder for states if a finished training saved none."""
    if [path.name for path in config.states.iterdir()] == [_RECORD]:
        shutil.rmtree(config.states)


def latest_state(config: CheckpointConfig) -> str | None:
    states = [path.parent for path in config.states.glob(f"checkpoint-*/{SAVED}")] if config.load_enable else []
    return str(max(states, key=lambda state: int(state.name.removeprefix("checkpoint-")))) if states else None


def _settings(config: TrainConfig) -> dict[str, str]:
    """The flags that decide what a run learns."""
    groups = {"data": config.data, "rm": config.rm, "adam": config.adam, "ds.lora": config.ds.lora}
    flags = {f"{group}.{name}": value for group, part in groups.items() for name, value in vars(part).items()}
    flags |= {f"train.{name}": getattr(config.train, name) for name in ("max_epochs", "batch_size", "seed")}
    flags |= {f"model.{name}": getattr(config.model, name) for name in ("model_name_or_path", "margin_loss_enable")}
    flags |= {name: getattr(config, name) for name in ("lr_scheduler", "lr_warmup_ratio", "min_lr_ratio", "max_norm")}
    return {flag: str(value) for flag, value in flags.items() if flag != "data.dataloader_num_workers"}
