"""What every reward shaping is."""

from typing import ClassVar

from torch import Tensor


class Shaping:
    """Says how much to take off each reward. The keyword-only arguments of `__init__` are its options.

    One that follows a run keeps what it has seen in `state`, which is saved and restored with the run.
    """

    default_weight: ClassVar[float] = 1.0

    def __init__(self, centre: float, spread: float) -> None:
        """The mean and the standard deviation of the rewards on the model's training data: 0 and 1, unless raw."""
        self.centre, self.spread = centre, spread
        self.state: dict[str, Tensor] = {}
        self.in_run = False
        """Whether training samples have begun to come. A file that is scored is not a run."""

    def __call__(self, rewards: Tensor, prompts: Tensor) -> Tensor:
        """[n] What to subtract. `prompts` holds a number that the samples of one prompt share. Changes nothing."""
        raise NotImplementedError

    def observe(self, rewards: Tensor, prompts: Tensor) -> None:
        """Takes in one step's rollouts, after they have been rewarded."""

    def restore(self, state: dict[str, Tensor]) -> None:
        self.state = state
