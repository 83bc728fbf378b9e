"""Which checkpoint a run resumes from, and which policy it keeps as its best."""

import json
import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from openrlhf_purm.disk import read_json, staged, write_text
from openrlhf_purm.errors import require
from openrlhf_purm.folders import BEST_FILE, POLICY, RUN_FILE, claim

log = logging.getLogger(__name__)

WHOLE = "metric.json"
"""OpenRLHF writes this file into a checkpoint last, so its presence shows that the checkpoint is complete."""


@dataclass(frozen=True)
class Checkpoints:
    """DeepSpeed's states of the policy and the critic, in --ckpt.path."""

    path: Path
    has_critic: bool

    @property
    def folders(self) -> list[Path]:
        return [self.path / role for role in ("_actor", "_critic")]

    def policy(self, step: int) -> Path:
        """The folder with the policy's weights in transformers or PEFT format. It is deleted with its checkpoint."""
        return self.folders[0] / f"global_step{step}" / "policy"

    def latest(self) -> int | None:
        """The last step that the policy, and the critic if there is one, both finished saving."""
        folders = self.folders[: 1 + self.has_critic]
        tags = ({path.parent.name for path in folder.glob(f"global_step*/{WHOLE}")} for folder in folders)
        return max((int(tag.removeprefix("global_step")) for tag in set.intersection(*tags)), default=None)

    def point_at(self, step: int) -> None:
        """Makes `step` the checkpoint to resume from, and deletes incomplete checkpoints.

        After a kill, DeepSpeed's `latest` can name an incomplete checkpoint, or differ between policy and critic.
        """
        for folder in filter(Path.exists, self.folders):
            write_text(folder / "latest", f"global_step{step}")
            for state in folder.glob("global_step*"):  # An incomplete checkpoint would count towards --ckpt.max_num.
                if not (state / WHOLE).exists():
                    shutil.rmtree(state)


def export_policy(run: Path, step: int | None, out: Path | None) -> Path:
    """Copies a checkpoint's policy to a folder of its own, because a run deletes its older checkpoints."""
    checkpoints = Checkpoints(run / read_json(run / RUN_FILE).get("checkpoints", "checkpoints"), has_critic=False)
    states = (int(path.name.removeprefix("global_step")) for path in checkpoints.folders[0].glob("global_step*"))
    steps = sorted(one for one in states if checkpoints.policy(one).exists())
    require(steps, f"no checkpoint of {run} holds a policy. A run saves them with --ckpt.save_steps")
    step = steps[-1] if step is None else step
    require(step in steps, f"{run} has no checkpoint at step {step}. It has: {', '.join(map(str, steps))}")
    out = out or Path(f"{run.resolve()}-step-{step}")
    with claim(out, POLICY), staged(out) as staging:
        shutil.copytree(checkpoints.policy(step), staging, dirs_exist_ok=True)
    return out


class Best:
    """Manages the folder `best`: the best policy so far, and `best.json` with its step, metric and value."""

    def __init__(self, output: Path) -> None:
        self.folder = output / "best"
        self.record = self.folder / BEST_FILE
        self.new, self.old = output / ".best-new", output / ".best-old"

    def check(self) -> None:
        """Raises an error if `best` was not written by a run or is damaged. Either would otherwise stop the run
        later."""
        require(
            self.record.exists() or not self.folder.exists(),
            f"{self.folder} would be replaced by the best policy, and no run wrote it. Move it away",
        )
        if self.record.exists():
            read_json(self.record)

    def offer(
        self, step: int, metric: str, value_at: Callable[[int], float | None], save: Callable[[Path], object]
    ) -> None:
        """Saves this step's policy if it is the best so far.

        `value_at` gives the metric at a step. If it has a value for the saved step, that replaces the recorded one.
        """
        if self.old.exists() and not self.folder.exists():  # The process was killed between the two renames below.
            self.old.rename(self.folder)
        self.check()
        held = read_json(self.record) if self.record.exists() else {}
        value, record = value_at(step), held["value"] if held.get("metric") == metric else -math.inf
        if held.get("metric") == metric and held["step"] != step and (revised := value_at(held["step"])) is not None:
            record = revised
        if value is None or not value > record:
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
