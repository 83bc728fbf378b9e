"""The registry of reward shapings. Unlike an uncertainty, a shaping uses only the rewards and not the features."""

from openrlhf_purm.registry import Registry
from openrlhf_purm.shaping.base import Shaping
from openrlhf_purm.shaping.excess import Excess
from openrlhf_purm.shaping.par import PAR

__all__ = ["SHAPINGS", "Shaping", "register"]

SHAPINGS = Registry[Shaping]("--penalty.shaping", "--penalty", {"excess": Excess, "par": PAR})
register = SHAPINGS.register
