"""One file for each reward shaping, and their registry. A shaping reads only rewards, so it is not an uncertainty."""

from openrlhf_purm.registry import Registry
from openrlhf_purm.shaping.base import Shaping
from openrlhf_purm.shaping.excess import Excess
from openrlhf_purm.shaping.par import PAR

__all__ = ["SHAPINGS", "Shaping", "register"]

SHAPINGS = Registry[Shaping]("--penalty.shaping", "--penalty", {"excess": Excess, "par": PAR})
register = SHAPINGS.register
