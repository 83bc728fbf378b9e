"""The Laplace approximation to the posterior of the last layer."""

from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty
from openrlhf_purm.uncertainty.calibration import Calibration


class Posterior(Uncertainty):
    """u = √(zᵀH⁻¹z), in multiples of its mean over the reference population.

    z is the centred input of the last layer, and H = τI + Σ p(1 − p) · ddᵀ is the Hessian of the loss over the
    training pairs, with d = z(chosen) − z(rejected), p = p(chosen ≻ rejected) and a small ridge τ.
    """

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration)
        self.unit = float(calibration.typical_posterior)

    def __call__(self, prediction: Prediction) -> Tensor:
        z = prediction.features - self.calibration.centre
        return (z @ self.calibration.posterior_root.T).norm(dim=-1)
