"""Decides whether a run resumes, replaces or must refuse the output folder of an earlier run."""

import logging
import os
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from openrlhf_purm import fingerprints, folders
from openrlhf_purm.data.prompts import Prompt
from openrlhf_purm.disk import CONFIG_FILE, PAUSE_FILE, remove_model, write_text
from openrlhf_purm.errors import require
from openrlhf_purm.model.checkpoint import ADAPTER_FILE, read_config
from openrlhf_purm.ppo.checkpoints import WHOLE, Best
from openrlhf_purm.ppo.plan.plan import Plan
from openrlhf_purm.reward.run_log import RunLog

log = logging.getLogger(__name__)

_OWNER = "owner"
"""A file in the checkpoint folder that names the output folder of the run that wrote the checkpoints."""


def describe(plan: Plan, prompts: Iterable[Prompt]) -> dict[str, Any]:
    """Returns the contents of the run's `run.json`."""
    config = plan.config
    models, gold = config.reward.models.values(), config.gold.model_name_or_path
    judge = config.judge.model_name_or_path
    return {
        "method": " and ".join(read_config(name).get("method", "imported") for name in models),
        "penalty": asdict(config.penalty),
        "kl": plan.kl,
        "policy": plan.policy,
        "reward_model": ",".join(models),
        "gold_model": gold,
        "checkpoints": os.path.relpath(plan.checkpoints.path, plan.folder),
        "judge": judge,
        "judge_is_gold": bool(judge) and (judge, config.judge.served_model) == (gold, config.gold.served_model),
        "fingerprints": {
            "policy": fingerprints.of_model(plan.policy),
            "reward_model": ",".join(map(fingerprints.of_model, models)),
            "gold_model": gold and fingerprints.of_model(gold),
            "set of prompts": fingerprints.of_values((one.messages, one.tools, one.label) for one in prompts),
        },
    }


def check(plan: Plan, description: dict[str, Any]) -> None:
    """Rejects an earlier run's folder, unless the flags say to resume or overwrite it. It changes nothing on disk."""
    run, folder, overwrite = RunLog(plan.folder), plan.folder, plan.config.ckpt.overwrite
    for start in map(Path, filter(None, (plan.policy, plan.critic))):
        require(
            plan.resumes_from or not (start == folder or folders.PPO_RUN.covers(folder, start)),
            f"this run would replace {start}, a model that it starts from. Choose another --ckpt.output_dir",
        )
    folders.check(folder, folders.PPO_RUN, plan.inputs)
    folders.keep_inputs(plan.inputs, lambda path: any(map(path.resolve().is_relative_to, plan.checkpoints.folders)))
    Best(folder).check()
    _check_checkpoints_are_ours(plan)

    replacing = overwrite and not plan.resumes_from
    changed = _changes(run.description(), description) if run.run.exists() and not replacing else {}
    if plan.resumes_from:
        require(
            not changed,
            f"the run in {folder} has another {' and '.join(changed)}: {', '.join(changed.values())}. "
            "Resume it with its original settings. To continue from it with new settings, "
            f"choose another --ckpt.output_dir and copy {plan.checkpoints.path} into it as `checkpoints`",
        )
        return
    actor = plan.checkpoints.folders[0]
    # With --ckpt.load_enable, a run with the same settings that was killed before its first checkpoint restarts.
    unfinished = (run.samples.path.exists() and run.samples.path.stat().st_size) or actor.exists()
    results = (folder / CONFIG_FILE).exists() or any(actor.glob(f"*/{WHOLE}"))
    require(
        overwrite or not (results or (unfinished and (changed or not plan.wants_resume))),
        f"{folder} holds another run. Choose another --ckpt.output_dir, or pass --ckpt.overwrite to replace it"
        + (", or --ckpt.load_enable to resume it" if plan.checkpoints.latest() else ""),
    )


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Returns the settings that changed, with their earlier values.

    Models are compared by their content, or by name for a run in format 1.
    """
    changed = {"penalty": str(earlier["penalty"])} if earlier["penalty"] != now["penalty"] else {}
    if (
        earlier.get("judge") and not now["judge"]
    ):  # Without its judge, the reward would lose its repairs. To only stop asking, use --judge.budget 0.
        changed["judge"] = earlier["judge"]
    before, after = (one["fingerprints"] if "fingerprints" in earlier else one for one in (earlier, now))
    for name in now["fingerprints"]:
        # Gold may be added or removed, but not replaced: `best` and the alarm cannot compare two golds' scales.
        if before.get(name) and after.get(name) and before[name] != after[name]:
            changed[name] = f"{earlier[name]} as it was then" if name in earlier else "the data has changed"
    return changed


def _check_checkpoints_are_ours(plan: Plan) -> None:
    owner = plan.checkpoints.path / _OWNER
    if owner.is_relative_to(plan.folder) or not (owner.exists() or plan.checkpoints.folders[0].exists()):
        return
    theirs = owner.read_text() if owner.exists() else "another run"
    require(
        theirs == str(plan.folder),
        f"--ckpt.path holds the checkpoints of {theirs}, which this run would delete. Leave that flag out, "
        f"or, to continue from them, copy them to {plan.folder / 'checkpoints'}",
    )


def begin(plan: Plan, description: dict[str, Any]) -> None:
    """Prepares the folder after `check` has passed: deletes stale files, and writes `run.json`."""
    folder, run = plan.folder, RunLog(plan.folder)
    if plan.resumes_from:
        plan.checkpoints.point_at(plan.resumes_from)
        log.info(f"resuming from global_step{plan.resumes_from}")
    else:
        if plan.wants_resume:
            log.info("there is no checkpoint to resume from, so this is a new run")
        best = [Best(folder).folder] if plan.config.ckpt.overwrite else []
        for stale in filter(Path.exists, [*plan.checkpoints.folders, *best, folder / "tensorboard"]):
            shutil.rmtree(stale)
        run.rewind(0)
        if plan.config.ckpt.overwrite and run.run.exists() and run.description().get("judge"):
            run.labels.rewind(0)
            shutil.rmtree(folder / folders.REPAIRED_FOLDER, ignore_errors=True)
        remove_model(folder)  # The old policy could be mistaken for the new run's.
        for name in (ADAPTER_FILE, "adapter_model.safetensors", "adapter_model.bin"):
            (folder / name).unlink(missing_ok=True)
    (folder / PAUSE_FILE).unlink(missing_ok=True)
    write_text(plan.checkpoints.path / _OWNER, str(folder))
    run.describe(**description)
