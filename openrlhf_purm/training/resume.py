"""Decides whether the checkpoints of an earlier training are resumed, replaced or left alone."""

import json
import shutil
from pathlib import Path

from openrlhf_purm.disk import PAUSE_FILE, read_json, write_text
from openrlhf_purm.errors import require
from openrlhf_purm.training.config import CheckpointConfig, TrainConfig

_RECORD = "settings.json"
SAVED = "saved"
"""A file that appears in a state once every rank has finished writing it."""


def may_resume(config: TrainConfig, fingerprints: dict[str, str] | None = None) -> bool:
    """Returns whether to resume. Checkpoints of another run are an error, unless --ckpt.overwrite is given.

    `fingerprints` holds the hashes of the data and the model once they have loaded, keyed by their names in an error.
    """
    ckpt, settings = config.ckpt, _settings(config) | (fingerprints or {})
    if not _states(ckpt):
        return False
    record = ckpt.states / _RECORD
    require(record.exists(), f"{ckpt.states} holds another tool's checkpoints. Choose another --ckpt.path")
    if ckpt.overwrite and not ckpt.load_enable:
        return False
    earlier = read_json(record)
    changed = [name for name in settings if earlier.get(name, settings[name]) != settings[name]]
    if ckpt.load_enable and not changed:
        return True
    names = ", ".join(name if name in (fingerprints or ()) else f"--{name}" for name in changed)
    cure = f" with another {names}. Choose another folder" if changed else ". Pass --ckpt.load_enable to resume it"
    require(ckpt.overwrite, f"{ckpt.states} holds another run{cure}, or pass --ckpt.overwrite")
    return False


def begin(config: TrainConfig, fingerprints: dict[str, str]) -> bool:
    """Clears away the states that are not to be resumed, and records this run. Returns whether it resumes."""
    resume = may_resume(config, fingerprints)
    for state in [] if resume else _states(config.ckpt):
        shutil.rmtree(state)
    (config.ckpt.output_dir / PAUSE_FILE).unlink(missing_ok=True)
    if not config.rm.freeze_backbone:  # Even with no --ckpt.save_steps, a pause leaves a state.
        share = share_held_out(config) if resume else config.eval.share
        record = _settings(config) | fingerprints | {"eval.hold_out": share}
        write_text(config.ckpt.states / _RECORD, json.dumps(record))
    return resume


def share_held_out(config: TrainConfig) -> float:
    """Returns the share of prompts to hold out. A resumed training keeps the share that it recorded, if any."""
    record = config.ckpt.states / _RECORD
    return float(read_json(record).get("eval.hold_out", 0)) if config.ckpt.load_enable else config.eval.share


def tidy(config: CheckpointConfig) -> None:
    """Removes the folder for states if a finished training saved none."""
    if [path.name for path in config.states.iterdir()] == [_RECORD]:
        shutil.rmtree(config.states)


def latest_state(config: CheckpointConfig) -> str | None:
    states = [path.parent for path in config.states.glob(f"checkpoint-*/{SAVED}")] if config.load_enable else []
    return str(max(states, key=lambda state: int(state.name.removeprefix("checkpoint-")))) if states else None


def _states(config: CheckpointConfig) -> list[Path]:
    return [*config.states.glob("checkpoint-*"), *config.states.glob("teacher/checkpoint-*")]


def _settings(config: TrainConfig) -> dict[str, str]:
    """The flags that decide what a run learns."""
    groups = {"data": config.data, "rm": config.rm, "adam": config.adam, "ds.lora": config.ds.lora}
    flags = {f"{group}.{name}": value for group, part in groups.items() for name, value in vars(part).items()}
    flags |= {f"train.{name}": getattr(config.train, name) for name in ("max_epochs", "batch_size", "seed")}
    flags |= {f"model.{name}": getattr(config.model, name) for name in ("model_name_or_path", "margin_loss_enable")}
    flags |= {name: getattr(config, name) for name in ("lr_scheduler", "lr_warmup_ratio", "min_lr_ratio", "max_norm")}
    return {flag: str(value) for flag, value in flags.items() if flag != "data.dataloader_num_workers"}
