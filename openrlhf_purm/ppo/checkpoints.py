"""Which checkpoint a run resumes from, and which policy it keeps as its best."""

import json
import logging
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from openrlhf_purm.disk import read_json, write_text
from openrlhf_purm.errors import require
from openrlhf_purm.folders import BEST_FILE

log = logging.getLogger(__name__)

WHOLE = "metric.json"
"""OpenRLHF writes this into a checkpoint last."""


@dataclass(frozen=True)
class Checkpoints:
    """DeepSpeed's states of the policy and the critic, in --ckpt.path."""

    path: Path
    has_critic: bool

    @property
    def folders(self) -> list[Path]:
        return [self.path / role for role in ("_actor", "_critic")]

    def latest(self) -> int | None:
        """The last step that the policy, and the critic if there is one, both finished saving."""
        folders = self.folders[: 1 + self.has_critic]
        tags = ({path.parent.name for path in folder.glob(f"global_step*/{WHOLE}")} for folder in folders)
        return max((int(tag.removeprefix("global_step")) for tag in set.intersection(*tags)), default=None)

    def point_at(self, step: int) -> None:
        """After a kill, DeepSpeed's `latest` can name half a checkpoint, or different steps for policy and critic."""
        for folder in filter(Path.exists, self.folders):
            write_text(folder / "latest", f"global_step{step}")
            for state in folder.glob("global_step*"):  # It would count as one of the few that are kept.
                if not (state / WHOLE).exists():
                    shutil.rmtree(state)


class Best:
    """The folder `best`, which holds the policy with the highest value so far, and `best.json` to say what that was."""

    def __init__(self, output: Path) -> None:
        self.folder = output / "best"
        self.record = self.folder / BEST_FILE
        self.new, self.old = output / ".best-new", output / ".best-old"

    def check(self) -> None:
        """Refuses a `best` that is the user's own, or that is damaged. Either would stop the run much later."""
        require(
            self.record.exists() or not self.folder.exists(),
            f"{self.folder} would be replaced by the best policy, and no run wrote it. Move it away",
        )
        if self.record.exists():
            read_json(self.record)

    def offer(self, step: int, metric: str, value: float, save: Callable[[Path], object]) -> None:
        if self.old.exists() and not self.folder.exists():  # A kill came between the two renames below.
            self.old.rename(self.folder)
        self.check()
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
