"""Errors that the commands show without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the cause and, where there is one, the cure."""


class ScoreError(UserError):
    """A model gave NaN or infinity. The message names the sample."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
