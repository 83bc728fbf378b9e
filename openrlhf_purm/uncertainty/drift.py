"""Each sample's part in moving the policy to where the data is thin."""

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty
from openrlhf_purm.uncertainty.calibration import Calibration


class Drift(Uncertainty):
    """u = zᵀΣ⁻¹m, the gradient of ½ mᵀΣ⁻¹m.

    z is the centred input of the last layer, Σ its covariance over the reference population, and m its running mean
    over rollouts. u is signed. Its mean over a step is about the policy's squared distance from the reference, in
    standard deviations.
    """

    default_weight = 0.05

    def __init__(self, calibration: Calibration, rate: float) -> None:
        super().__init__(calibration)
        self.rate = rate
        self.state = {"mean": torch.zeros_like(calibration.centre)}

    def __call__(self, prediction: Prediction) -> Tensor:
        root = self.calibration.covariance_root
        return (prediction.features - self.calibration.centre) @ (root.T @ (root @ self.state["mean"]))

    def observe(self, prediction: Prediction) -> None:
        self.state = {"mean": self.state["mean"].lerp(prediction.features.mean(0) - self.calibration.centre, self.rate)}
