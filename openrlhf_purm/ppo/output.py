"""What a run may do with the folder of an earlier one."""

import shutil
from pathlib import Path
from typing import Any

from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import CALIBRATION_FILE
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
    owner = Path(args.ckpt.path, _OWNER)
    if owner.exists() and not owner.is_relative_to(log.folder):
        require(
            owner.read_text() == str(log.folder),
            f"--ckpt.path holds the checkpoints of {owner.read_text()}, which this run would delete. Copy them",
        )
    earlier = log.description() if log.run.exists() else description
    earlier["penalty"] = description["penalty"] | earlier["penalty"]  # An earlier release had fewer settings.
    changed = [key for key in ("penalty", "reward_model", "policy") if earlier[key] != description[key]]
    if resumed_step(args):
        require(
            not changed,
            f"the run in {log.folder} has another {' and '.join(changed)}: {[earlier[key] for key in changed]}. "
            "Give those to resume it. To go on from it with new settings, "
            f"choose another --ckpt.output_dir and copy {args.ckpt.path} into it as `checkpoints`",
        )
        return
    actor = state_folders(args)[0]
    # With --ckpt.load_enable, the same run, killed before its first checkpoint, just starts again.
    unfinished = any(True for _ in log.samples) or actor.exists()
    results = (log.folder / "config.json").exists() or any(actor.glob(f"*/{WHOLE}"))
    require(
        config.ckpt.overwrite or not (results or (unfinished and (changed or not args.ckpt.load_enable))),
        f"{log.folder} holds another run. Choose another --ckpt.output_dir, or pass --ckpt.overwrite to replace it"
        + (", or --ckpt.load_enable to resume it" if whole_steps(args) else ""),
    )


def claim(config: PPOConfig, args: Any) -> None:
    """Clears away what `check` found to be of no more use."""
    folder = config.ckpt.output_dir
    if not resumed_step(args):
        best = [Best(folder).folder] if config.ckpt.overwrite and Best(folder).record.exists() else []
        logs = [folder / "tensorboard"] if RunLog(folder).run.exists() else []
        for stale in filter(Path.exists, [*state_folders(args), *best, *logs]):
            shutil.rmtree(stale)
    if args.ckpt.load_enable:
        point_at_latest(args)
    Path(args.ckpt.path).mkdir(parents=True, exist_ok=True)
    Path(args.ckpt.path, _OWNER).write_text(str(folder))
