"""Errors that the commands show without a traceback."""

import re

_DISK_FULL = re.compile(
    r"(?i)no space left|quota exceeded|file too large|disk is full|enough disk space|unexpected pos \d|failed writing"
)
"""How the system, safetensors, tokenizers, SQLite, datasets and torch.save say it, in errors of as many types."""


class UserError(ValueError):
    """Bad input. The message names the cause and, where there is one, the cure."""


class RowError(UserError):
    """An error that already says which row of a file it is about."""


class ScoreError(UserError):
    """A model gave NaN or infinity. The message names the sample."""


class Paused(Exception):
    """A training was asked to pause, and did so after the step that this holds."""

    STATUS = 75  # EX_TEMPFAIL


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def full_disk(error: BaseException) -> str | None:
    """The line in which an error, perhaps with a Ray actor's traceback in it, says that a write found no room."""
    return next((line.strip() for line in str(error).splitlines() if _DISK_FULL.search(line)), None)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
