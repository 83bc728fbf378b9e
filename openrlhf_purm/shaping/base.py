"""The base class of reward shapings."""

from typing import ClassVar

from torch import Tensor


class Shaping:
    """Computes how much to subtract from each reward.

    The keyword-only arguments of `__init__` are its options. A shaping that depends on earlier training steps keeps its
    statistics in `state`, which is saved and restored with the run.
    """

    default_weight: ClassVar[float] = 1.0

    def __init__(self, centre: float, spread: float) -> None:
        """Takes the mean and standard deviation of the rewards on the training data, which are 0 and 1 if
        standardised."""
        self.centre, self.spread = centre, spread
        self.state: dict[str, Tensor] = {}
        self.in_run = False
        """Whether any sample from a training step has arrived. It stays false when a file is scored."""

    def __call__(self, rewards: Tensor, prompts: Tensor) -> Tensor:
        """Returns the amount to subtract, [n]. `prompts` holds each sample's prompt id. It must not change the
        state."""
        raise NotImplementedError

    def observe(self, rewards: Tensor, prompts: Tensor) -> None:
        """Updates the state with one step's rollouts, after their rewards have been computed."""

    def restore(self, state: dict[str, Tensor]) -> None:
        self.state = state
