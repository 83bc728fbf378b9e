"""A plugin that adds an uncertainty: how far a sample's features lie from those of the training data.

purm ppo … --plugin examples/mahalanobis.py --penalty.uncertainty mahalanobis --penalty.slack 0.5
"""

from torch import Tensor

from openrlhf_purm.uncertainty import Calibration, Prediction, Uncertainty, register


@register("mahalanobis")
class Mahalanobis(Uncertainty):
    """u = max(0, √(zᵀΣ⁻¹z / D) − `slack`), where z is the centred input of the last layer, and D its size."""

    default_weight = 0.5

    def __init__(self, calibration: Calibration, *, slack: float = 0.0) -> None:
        super().__init__(calibration)
        self.slack = slack

    def __call__(self, prediction: Prediction) -> Tensor:
        whitened = (prediction.features - self.calibration.centre) @ self.calibration.covariance_root.T
        return (whitened.square().mean(1).sqrt() - self.slack).clamp(min=0)
