"""The registry of uncertainty measures, and the calibration that they use. Each measure has its own file."""

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.registry import Registry
from openrlhf_purm.uncertainty.base import Uncertainty
from openrlhf_purm.uncertainty.calibration import Calibration
from openrlhf_purm.uncertainty.drift import Drift
from openrlhf_purm.uncertainty.overlap import Overlap
from openrlhf_purm.uncertainty.posterior import Posterior
from openrlhf_purm.uncertainty.std import StandardDeviation

__all__ = ["UNCERTAINTIES", "Calibration", "Prediction", "Uncertainty", "register"]

UNCERTAINTIES = Registry[Uncertainty](
    "--penalty.uncertainty",
    "--penalty",
    {"posterior": Posterior, "drift": Drift, "overlap": Overlap, "std": StandardDeviation},
)
register = UNCERTAINTIES.register
