"""Bradley–Terry with label smoothing."""

from torch import Tensor

from openrlhf_purm.methods.base import Labels, Prediction, preference_loss
from openrlhf_purm.methods.bt import BradleyTerry


class LabelSmoothing(BradleyTerry):
    """The loss is −(1 − ε) log S(Δ) − ε log S(−Δ)."""

    def __init__(self, width: int, *, epsilon: float = 0.1) -> None:
        super().__init__(width)
        if not 0 <= epsilon < 0.5:
            raise ValueError("epsilon must be at least 0 and below 0.5")
        self.epsilon = epsilon

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        return preference_loss(chosen.mean - rejected.mean, self.epsilon + (1 - 2 * self.epsilon) * labels.target)
