"""Drift: how much each sample pulls the policy further in the direction in which it has already moved."""

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty
from openrlhf_purm.uncertainty.calibration import Calibration


class Drift(Uncertainty):
    """u = zᵀΣ⁻¹m, the derivative of ½ mᵀΣ⁻¹m in the direction of z.

    z is the centred input of the last layer, Σ is its covariance over the reference population, and m is its running
    mean over rollouts. u can be negative. Its mean over a step is about the policy's squared distance from the centre,
    in standard deviations.

    The centre is the mean of the run's first `drift_origin` rollouts, or of the reference population if that option is
    0. Each later step updates m ← (1 − `drift_rate`) · m + `drift_rate` · (the step's mean z).
    """

    default_weight = 0.0125
    needs_run = True

    def __init__(self, calibration: Calibration, *, drift_rate: float = 0.2, drift_origin: int = 128) -> None:
        super().__init__(calibration)
        if not 0 < drift_rate <= 1 or drift_origin < 0:
            raise ValueError("drift_rate must be above 0 and at most 1, and drift_origin must not be negative")
        self.rate, self.origin = drift_rate, drift_origin
        self.state = {"mean": torch.zeros_like(calibration.centre)}
        if drift_origin:
            self.state |= {"centre": calibration.centre, "seen": torch.tensor(0)}

    def __call__(self, prediction: Prediction) -> Tensor:
        root = self.calibration.covariance_root
        return self._centred(prediction) @ (root.T @ (root @ self.state["mean"]))

    def observe(self, prediction: Prediction) -> None:
        state, count = self.state, len(prediction.mean)
        if self.origin and state["seen"] < self.origin:
            seen = state["seen"] + count
            self.state = state | {
                "centre": state["centre"].lerp(prediction.features.mean(0), count / seen),
                "seen": seen,
            }
        else:
            self.state = state | {"mean": state["mean"].lerp(self._centred(prediction).mean(0), self.rate)}

    def _centred(self, prediction: Prediction) -> Tensor:
        return prediction.features - self.state.get("centre", self.calibration.centre)


def distance(calibration: Calibration, prediction: Prediction) -> float:
    """Estimates √(mᵀΣ⁻¹m), the Mahalanobis distance of these samples' mean m from the reference population's mean.

    Each sample's product with itself is left out, which removes the upward bias that sampling noise gives mᵀΣ⁻¹m.
    """
    z = (prediction.features - calibration.centre) @ calibration.covariance_root.T
    squared = (z.sum(0).square().sum() - z.square().sum()) / max(1, len(z) * (len(z) - 1))
    return float(squared.clamp(min=0).sqrt())
