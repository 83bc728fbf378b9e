"""Errors that the commands show without a traceback."""

PAUSE_FILE = "pause"
"""A training that finds this file in its output folder saves a checkpoint and exits."""


class UserError(ValueError):
    """Bad input. The message names the cause and, where there is one, the cure."""


class ScoreError(UserError):
    """A model gave NaN or infinity. The message names the sample."""


class Paused(Exception):
    """A training was asked to pause, and did so after the step that this holds."""

    STATUS = 75  # EX_TEMPFAIL


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
