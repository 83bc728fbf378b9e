"""Which checkpoint a run resumes from, and which policy it keeps as its best."""

import json
import logging
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from openrlhf_purm.disk import read_json, write_text

log = logging.getLogger(__name__)

WHOLE = "metric.json"
"""OpenRLHF writes this into a checkpoint last."""


def state_folders(args: Any) -> list[Path]:
    return [Path(args.ckpt.path) / role for role in ("_actor", "_critic")]


def whole_steps(args: Any) -> list[int]:
    """The steps that the policy, and the critic if there is one, both finished saving."""
    folders = state_folders(args)[: 2 if args.critic.model_name_or_path else 1]
    tags = ({path.parent.name for path in folder.glob(f"global_step*/{WHOLE}")} for folder in folders)
    return sorted(int(tag.removeprefix("global_step")) for tag in set.intersection(*tags))


def point_at_latest(args: Any) -> None:
    """After a kill, DeepSpeed's `latest` can name half a checkpoint, or different steps for policy and critic."""
    tags = [f"global_step{step}" for step in whole_steps(args)]
    for folder in filter(Path.exists, state_folders(args)):
        if tags:
            write_text(folder / "latest", tags[-1])
        for state in folder.glob("global_step*"):  # It would count as one of the few that are kept.
            if not (state / WHOLE).exists():
                shutil.rmtree(state)
    args.ckpt.load_enable = bool(tags)
    log.info(f"resuming from {tags[-1]}" if tags else "there is no checkpoint to resume from, so this is a new run")


class Best:
    """The folder `best`, which holds the policy with the highest value so far, and `best.json` to say what that was."""

    def __init__(self, output: Path) -> None:
        self.folder = output / "best"
        self.record = self.folder / "best.json"
        self.new, self.old = output / ".best-new", output / ".best-old"

    def offer(self, step: int, metric: str, value: float, save: Callable[[Path], object]) -> None:
        if self.old.exists() and not self.folder.exists():  # A kill came between the two renames below.
            self.old.rename(self.folder)
        held = read_json(self.record) if self.record.exists() else {}
        if not value > (held["value"] if held.get("metric") == metric else -math.inf):
            return
        for leftover in (self.new, self.old):
            shutil.rmtree(leftover, ignore_errors=True)
        save(self.new)
        write_text(self.new / self.record.name, json.dumps({"step": step, "metric": metric, "value": value}) + "\n")
        if self.folder.exists():
            self.folder.rename(self.old)
        self.new.rename(self.folder)
        shutil.rmtree(self.old, ignore_errors=True)
        log.info(f"step {step} is the best so far, with {metric} {value:.3f}: saved {self.folder}")
