"""One file a method, and their registry."""

import inspect
from collections.abc import Mapping
from typing import Any

from openrlhf_purm.errors import UserError
from openrlhf_purm.methods.base import Method
from openrlhf_purm.methods.bnrm import BNRM
from openrlhf_purm.methods.bt import BradleyTerry
from openrlhf_purm.methods.purm import PURM

METHODS: dict[str, type[Method]] = {
    "bt": BradleyTerry,
    "purm": PURM,
    "bnrm": BNRM,
}


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Every option of a method, given or not, so that a checkpoint does not depend on later defaults."""
    if name not in METHODS:
        raise UserError(f"--rm.method {name} is unknown. Choose from: {', '.join(METHODS)}")
    parameters = inspect.signature(METHODS[name]).parameters.values()
    resolved = {parameter.name: parameter.default for parameter in parameters if parameter.kind.name == "KEYWORD_ONLY"}
    for key, value in options.items():
        if key not in resolved:
            raise UserError(f"--rm.options: {name} has no option `{key}`. It has: {', '.join(resolved) or 'none'}")
        kind = type(resolved[key])
        try:
            resolved[key] = kind(value)
        except ValueError:
            raise UserError(f"--rm.options: `{key}` must be of type {kind.__name__}, not {value!r}") from None
    return resolved


def build_method(name: str, width: int, options: Mapping[str, Any]) -> Method:
    options = resolve_options(name, options)
    try:
        return METHODS[name](width, **options)
    except ValueError as error:
        raise UserError(f"--rm.options: {error}") from None
