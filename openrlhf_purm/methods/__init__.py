"""The registry of reward modelling methods. Each method has its own file."""

from collections.abc import Mapping
from typing import Any

from openrlhf_purm.methods.base import Labels, Linear, Method, Prediction, preference_loss, zero_linear
from openrlhf_purm.methods.bnrm import BNRM
from openrlhf_purm.methods.brme import BRME
from openrlhf_purm.methods.bt import BradleyTerry
from openrlhf_purm.methods.ensemble import Ensemble, Heads
from openrlhf_purm.methods.inform import InfoRM
from openrlhf_purm.methods.margin import Margin
from openrlhf_purm.methods.purm import PURM
from openrlhf_purm.methods.rrm import RRM
from openrlhf_purm.methods.smoothing import LabelSmoothing
from openrlhf_purm.registry import Registry

__all__ = ["METHODS", "Labels", "Linear", "Method", "Prediction", "preference_loss", "register", "zero_linear"]

METHODS = Registry[Method](
    "--rm.method",
    "--rm.options",
    {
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
    },
)
register = METHODS.register


def uses_language_loss(name: str) -> bool:
    return name == "grm" or name.startswith("grm-")


def _head(name: str) -> str:
    """Returns the name of the head that a method uses. GRM only adds a loss: `grm` uses `bt`, and `grm-X` uses `X`."""
    return "bt" if name == "grm" else name.removeprefix("grm-")


def find_method(name: str) -> type[Method]:
    return METHODS.find(_head(name))


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return METHODS.resolve(_head(name), options)


def build_method(name: str, width: int, options: Mapping[str, Any]) -> Method:
    return METHODS.build(_head(name), options, width)
