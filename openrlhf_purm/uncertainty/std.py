"""The method's own standard deviation."""

from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty, population_std
from openrlhf_purm.uncertainty.calibration import Calibration


class StandardDeviation(Uncertainty):
    """u = σ, in multiples of its mean over the reference population."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration)
        self.unit = float(population_std(calibration, "std").mean())

    def __call__(self, prediction: Prediction) -> Tensor:
        assert prediction.std is not None
        return prediction.std
