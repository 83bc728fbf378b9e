"""Errors that the commands show without a traceback."""

import re

_DISK_FULL = re.compile(
    r"(?i)no space left|quota exceeded|file too large|disk is full|enough disk space|unexpected pos \d|failed writing"
)
"""Matches a full disk as the OS, safetensors, tokenizers, SQLite, datasets and torch.save report it. They raise
different exception types, so the text is matched instead."""


class UserError(ValueError):
    """Bad input. The message names the cause and, where possible, what to do about it."""


class RowError(UserError):
    """An error that already says which row of a file it is about."""


class ScoreError(UserError):
    """A model gave NaN or infinity. The message names the sample."""


class Paused(Exception):
    """Raised when a training run pauses on request. Its argument is the last completed step."""

    STATUS = 75  # EX_TEMPFAIL


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, or else the name of its type, for quoting in our own errors."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def full_disk(error: BaseException) -> str | None:
    """Returns the line of an error that reports a full disk, if any. The error may include a Ray actor's traceback."""
    return next((line.strip() for line in str(error).splitlines() if _DISK_FULL.search(line)), None)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
