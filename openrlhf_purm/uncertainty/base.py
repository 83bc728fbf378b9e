"""What every kind of uncertainty is."""

from typing import ClassVar

import torch
from torch import Tensor

from openrlhf_purm.errors import UserError
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.calibration import Calibration


class Uncertainty:
    """u = 0. Subclasses measure something, and those that follow a run keep what they have seen in `state`."""

    default_weight: ClassVar[float] = 0.0

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.state: dict[str, Tensor] = {}
        self.unit = 1.0
        """The raw u that counts as 1 when rewards are standardised."""

    def __call__(self, prediction: Prediction) -> Tensor:
        """[n] The raw u of each sample. Changes nothing."""
        return torch.zeros_like(prediction.mean)

    def observe(self, prediction: Prediction) -> None:
        """Takes in one step's rollouts."""

    def restore(self, state: dict[str, Tensor]) -> bool:
        """Takes up a saved `state`, unless it is of another kind of uncertainty. Says whether it did."""
        if fits := state.keys() == self.state.keys():
            self.state = state
        return fits


def population_std(calibration: Calibration, name: str) -> Tensor:
    if calibration.population_std is None:
        raise UserError(
            f"--penalty.uncertainty {name} needs a method with a standard deviation, such as purm or bnrm. "
            "This model has none: use posterior or drift"
        )
    return calibration.population_std
