"""What every kind of uncertainty is."""

from typing import ClassVar

from torch import Tensor

from openrlhf_purm.errors import UserError
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.calibration import Calibration


class Uncertainty:
    """Says how little the model knows of each sample. The keyword-only arguments of `__init__` are its options.

    One that follows a run keeps what it has seen in `state`, which is saved and restored with the run.
    """

    default_weight: ClassVar[float] = 1.0
    needs_run: ClassVar[bool] = False
    """Whether it says nothing until it has seen some training steps."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.state: dict[str, Tensor] = {}
        self.unit = 1.0
        """The raw u that counts as 1 when rewards are standardised."""

    def __call__(self, prediction: Prediction) -> Tensor:
        """[n] The raw u of each sample. Changes nothing."""
        raise NotImplementedError

    def observe(self, prediction: Prediction) -> None:
        """Takes in one step's rollouts, after they have been rewarded."""

    def restore(self, state: dict[str, Tensor]) -> None:
        self.state = state


def population_std(calibration: Calibration, name: str) -> Tensor:
    if calibration.population_std is None:
        raise UserError(
            f"--penalty.uncertainty {name} needs a method with a standard deviation, such as purm or bnrm. "
            "This model has none: use posterior or drift"
        )
    return calibration.population_std
