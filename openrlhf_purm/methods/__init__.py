"""One file a method, and their registry."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from openrlhf_purm.errors import UserError, require
from openrlhf_purm.methods.base import Labels, Linear, Method, Prediction, zero_linear
from openrlhf_purm.methods.bnrm import BNRM
from openrlhf_purm.methods.brme import BRME
from openrlhf_purm.methods.bt import BradleyTerry
from openrlhf_purm.methods.ensemble import Ensemble, Heads
from openrlhf_purm.methods.inform import InfoRM
from openrlhf_purm.methods.margin import Margin
from openrlhf_purm.methods.purm import PURM
from openrlhf_purm.methods.rrm import RRM
from openrlhf_purm.methods.smoothing import LabelSmoothing
from openrlhf_purm.plugins import load_plugins

__all__ = ["METHODS", "Labels", "Linear", "Method", "Prediction", "register", "zero_linear"]

METHODS: dict[str, type[Method]] = {
    "bt": BradleyTerry,
    "purm": PURM,
    "bnrm": BNRM,
    "margin": Margin,
    "label-smoothing": LabelSmoothing,
    "ensemble": Ensemble,
    "heads": Heads,
    "brme": BRME,
    "rrm": RRM,
    "inform": InfoRM,
}


def register(name: str) -> Callable[[type[Method]], type[Method]]:
    """Adds a method from outside the package."""

    def add(method: type[Method]) -> type[Method]:
        METHODS[name] = method
        return method

    return add


def uses_language_loss(name: str) -> bool:
    return name == "grm" or name.startswith("grm-")


def find_method(name: str) -> type[Method]:
    """GRM adds a loss and no head: `grm` has BT's head, and `grm-bnrm` has BNRM's."""
    load_plugins()
    head = "bt" if name == "grm" else name.removeprefix("grm-")
    if head not in METHODS:
        raise UserError(
            f"--rm.method {name} is unknown. Choose from {', '.join(METHODS)}, grm and grm-bnrm, "
            "or name the file that defines it with --plugin"
        )
    return METHODS[head]


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Every option of a method, given or not, so that a checkpoint does not depend on later defaults."""
    parameters = inspect.signature(find_method(name)).parameters.values()
    resolved = {parameter.name: parameter.default for parameter in parameters if parameter.kind.name == "KEYWORD_ONLY"}
    for key, value in options.items():
        if key not in resolved:
            raise UserError(f"--rm.options: {name} has no option `{key}`. It has: {', '.join(resolved) or 'none'}")
        kind = type(resolved[key])
        require(kind in (bool, int, float, str), f"{name}'s option `{key}` needs a number, text or bool as its default")
        try:
            resolved[key] = {"true": True, "false": False}[str(value).lower()] if kind is bool else kind(value)
        except (KeyError, ValueError):
            raise UserError(f"--rm.options: `{key}` must be of type {kind.__name__}, not {value!r}") from None
    return resolved


def build_method(name: str, width: int, options: Mapping[str, Any]) -> Method:
    options = resolve_options(name, options)
    try:
        return find_method(name)(width, **options)
    except ValueError as error:
        raise UserError(f"--rm.options: {error}") from None
