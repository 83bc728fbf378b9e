"""Writes files and models atomically, and locks a folder against a second writer."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from openrlhf_purm.errors import UserError, require

CONFIG_FILE = "config.json"
PAUSE_FILE = "pause"
"""A training run that finds this file in its output folder saves a checkpoint and exits."""

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from None


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to. When the block succeeds, that file is flushed and replaces `path`."""
    require(
        path.is_file() or not path.exists(),
        f"{path} is not a file, so it cannot be overwritten with one. Choose another path",
    )
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with drafted(path) as draft:
        draft.write_text(text, "utf-8")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder to save a model in. When the block succeeds, that model replaces the one in `folder`.

    A folder loads as a model only if it has a config.json. That file is therefore removed first and moved in last, so a
    partly replaced model never loads. Other files in `folder` are kept.
    """
    staging = folder / ".saving"
    with locked(folder, ".saving-lock"):
        shutil.rmtree(staging, ignore_errors=True)  # A killed process may have left this folder.
        staging.mkdir()
        try:
            yield staging
            files = sorted(staging.iterdir(), key=lambda path: path.name == CONFIG_FILE)
            for path in filter(Path.is_file, files):
                _flush(path)
        except BaseException:
            shutil.rmtree(staging)
            raise
        remove_model(folder)
        for path in files:
            if path.is_dir():
                shutil.rmtree(folder / path.name, ignore_errors=True)
            path.replace(folder / path.name)
        staging.rmdir()


def remove_model(folder: Path) -> None:
    for path in [folder / CONFIG_FILE, *(path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name))]:
        path.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, name: str = ".lock") -> Iterator[None]:
    """Locks a folder against other processes. The lock is released even if this process is killed.

    The thread that holds the default lock may acquire it again.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock((folder / name).resolve(), blocking=False, is_singleton=name == ".lock")
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"a run is still going on in {folder}. Stop it, or choose another folder") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            (folder / name).unlink(missing_ok=True)
        lock.release()


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
