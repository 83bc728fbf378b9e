"""The base class of uncertainty measures."""

from typing import ClassVar

from torch import Tensor

from openrlhf_purm.errors import UserError
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.uncertainty.calibration import Calibration


class Uncertainty:
    """Measures how uncertain the reward model is about each sample.

    The keyword-only arguments of `__init__` are its options. A measure that depends on earlier training steps keeps its
    statistics in `state`, which is saved and restored with the run.
    """

    default_weight: ClassVar[float] = 1.0
    needs_run: ClassVar[bool] = False
    """Whether u is meaningless until some training steps have been observed, so that it cannot score a file."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration
        self.state: dict[str, Tensor] = {}
        self.unit = 1.0
        """The raw u is divided by this, unless --penalty.raw_units is set."""

    def __call__(self, prediction: Prediction) -> Tensor:
        """Returns the raw u of each sample, [n]. It must not change the state."""
        raise NotImplementedError

    def observe(self, prediction: Prediction) -> None:
        """Updates the state with one step's rollouts, after their rewards have been computed."""

    def restore(self, state: dict[str, Tensor]) -> None:
        self.state = state


def population_std(calibration: Calibration, name: str) -> Tensor:
    if calibration.population_std is None:
        raise UserError(
            f"--penalty.uncertainty {name} needs a method with a standard deviation, such as purm or bnrm. "
            "This model has none: use posterior or drift"
        )
    return calibration.population_std
