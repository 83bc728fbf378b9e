"""What a run may do with the folder of an earlier one."""

import shutil
from pathlib import Path
from typing import Any

from openrlhf_purm.disk import CONFIG_FILE, read_json, remove_model, write_text
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import ADAPTER_FILE, CALIBRATION_FILE
from openrlhf_purm.ppo.checkpoints import WHOLE, Best, point_at_latest, state_folders, whole_steps
from openrlhf_purm.ppo.config import PPOConfig
from openrlhf_purm.reward.run_log import RunLog

_OWNER = "owner"
"""A file beside the checkpoints that names their run's folder."""


def resumed_step(args: Any) -> int | None:
    return max(whole_steps(args), default=None) if args.ckpt.load_enable else None


def check(config: PPOConfig, args: Any, description: dict[str, Any]) -> None:
    """Refuses an earlier run's folder, unless told to resume or to overwrite that run. Changes nothing."""
    log = RunLog(config.ckpt.output_dir)
    require(
        not (log.folder / CALIBRATION_FILE).exists(),
        f"{log.folder} holds a reward model. Choose another --ckpt.output_dir",
    )
    _check_checkpoints_are_ours(log.folder, args)
    resuming = resumed_step(args)
    replacing = config.ckpt.overwrite and not resuming
    earlier = log.description() if log.run.exists() and not replacing else description
    earlier["penalty"] = description["penalty"] | earlier["penalty"]  # An earlier release had fewer settings.
    changed = [key for key in ("penalty", "reward_model", "policy") if earlier[key] != description[key]]
    golds = {earlier.get("gold_model"), description["gold_model"]} - {None}
    changed += ["gold_model"] * (len(golds) > 1)  # The best policy and the alarm would compare two scales.
    if resuming:
        require(
            not changed,
            f"the run in {log.folder} has another {' and '.join(changed)}: {[earlier[key] for key in changed]}. "
            "Give those to resume it. To go on from it with new settings, "
            f"choose another --ckpt.output_dir and copy {args.ckpt.path} into it as `checkpoints`",
        )
        if (record := Best(log.folder).record).exists():
            read_json(record)  # A damaged one would stop the run at its next checkpoint.
        return
    deleted = [*state_folders(args), Best(log.folder).folder]
    for start in map(Path, filter(None, (args.actor.model_name_or_path, args.critic.model_name_or_path))):
        require(
            start != log.folder and not any(map(start.is_relative_to, deleted)),
            f"this run would replace {start}, a model that it starts from. Choose another --ckpt.output_dir",
        )
    actor = state_folders(args)[0]
    # With --ckpt.load_enable, the same run, killed before its first checkpoint, just starts again.
    unfinished = (log.samples.path.exists() and log.samples.path.stat().st_size) or actor.exists()
    results = (log.folder / CONFIG_FILE).exists() or any(actor.glob(f"*/{WHOLE}"))
    require(
        config.ckpt.overwrite or not (results or (unfinished and (changed or not args.ckpt.load_enable))),
        f"{log.folder} holds another run. Choose another --ckpt.output_dir, or pass --ckpt.overwrite to replace it"
        + (", or --ckpt.load_enable to resume it" if whole_steps(args) else ""),
    )


def _check_checkpoints_are_ours(folder: Path, args: Any) -> None:
    owner = Path(args.ckpt.path, _OWNER)
    if owner.is_relative_to(folder) or not (owner.exists() or state_folders(args)[0].exists()):
        return
    theirs = owner.read_text() if owner.exists() else "another run"
    require(
        theirs == str(folder),
        f"--ckpt.path holds the checkpoints of {theirs}, which this run would delete. Leave that flag out, "
        f"or to go on from them copy them to {folder / 'checkpoints'}",
    )


def claim(config: PPOConfig, args: Any, description: dict[str, Any]) -> None:
    """Clears away what `check` found to be of no more use, and describes the new run."""
    folder, log = config.ckpt.output_dir, RunLog(config.ckpt.output_dir)
    if not resumed_step(args):
        best = [Best(folder).folder] if config.ckpt.overwrite and Best(folder).record.exists() else []
        logs = [folder / "tensorboard"] if log.run.exists() else []
        for stale in filter(Path.exists, [*state_folders(args), *best, *logs]):
            shutil.rmtree(stale)
        log.rewind(0)
        if log.run.exists():  # Its policy would pass for the new run's.
            remove_model(folder)
            for name in (ADAPTER_FILE, "adapter_model.safetensors", "adapter_model.bin"):
                (folder / name).unlink(missing_ok=True)
    if args.ckpt.load_enable:
        point_at_latest(args)
    write_text(Path(args.ckpt.path, _OWNER), str(folder))
    log.describe(**description)
