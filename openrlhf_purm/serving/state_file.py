"""Keeps the pipeline's state on disk, so that a restarted server continues where it stopped."""

import logging
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_state_path
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from openrlhf_purm.disk import drafted
from openrlhf_purm.errors import UserError
from openrlhf_purm.folders import check_file
from openrlhf_purm.reward.pipeline import RewardPipeline

log = logging.getLogger(__name__)


class StateFile:
    def __init__(self, pipeline: RewardPipeline, path: Path | None, port: int, fresh: bool) -> None:
        """Without `path`, uses one file per reward model, penalty and port, in the user's state directory."""
        self.pipeline, self.path = pipeline, path or self._own_path(f"{pipeline.fingerprint}-{port}")
        check_file(self.path)
        if self.path.exists() and not fresh:
            try:
                pipeline.load_state_dict(load_file(self.path))
            except (SafetensorError, UserError) as error:
                cause = error if isinstance(error, UserError) else f"it is damaged ({error})"
                raise UserError(f"cannot resume from {self.path}: {cause}. Pass --fresh_state to replace it") from None
            log.info(f"going on after {pipeline.steps:,} steps, from {self.path}. For a new run, pass --fresh_state")
        self.save()

    def _own_path(self, name: str) -> Path:
        """Returns a default path that no other server has locked. Several servers started with --port 0 share a
        `name`."""
        folder = user_state_path("openrlhf-purm", ensure_exists=True)
        for number in count():
            with suppress(Timeout):
                self._lock = FileLock(folder / f"{name}-{number}.lock", blocking=False, thread_local=False)
                self._lock.acquire()
                break
        return folder / f"{name}-{number}.safetensors"

    def save(self) -> None:
        with drafted(self.path) as draft:
            save_file(self.pipeline.state_dict(), draft)
