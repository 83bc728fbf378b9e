"""Keeps two trainings out of one folder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from openrlhf_purm.errors import UserError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with its process, however that ends. A file system that has no locks gives no protection."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as file:
        with suppress(OSError):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"a run is still going on in {folder}. Stop it, or choose another folder") from None
        try:
            yield
        finally:
            (folder / ".lock").unlink(missing_ok=True)
