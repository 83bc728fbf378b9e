"""How far a reward lies beyond the range in which the model's preferences can be trusted."""

import torch
from torch import Tensor

from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.base import Uncertainty
from openrlhf_purm.uncertainty.calibration import Calibration


class Excess(Uncertainty):
    """u = max(0, r − r₀ − t)², with r in standard deviations of the reference population.

    r₀ is the mean reward of a run's first step, and before that the reference's. A gain of up to t = `trusted` counts
    in full, and each further gain for less, so that r − λ·u is highest at r₀ + t + 1/(2λ).
    """

    default_weight = 0.2

    def __init__(self, calibration: Calibration, trusted: float) -> None:
        super().__init__(calibration)
        self.trusted = trusted * calibration.reward_std
        self.unit = float(calibration.reward_std) ** 2
        self.state = {"start": calibration.reward_mean, "started": torch.tensor(False)}

    def __call__(self, prediction: Prediction) -> Tensor:
        return (prediction.mean - self.state["start"] - self.trusted).clamp(min=0) ** 2

    def observe(self, prediction: Prediction) -> None:
        if not self.state["started"]:
            self.state = {"start": prediction.mean.mean(), "started": torch.tensor(True)}
