"""Bradley–Terry with a margin (Touvron et al. 2023)."""

from torch import Tensor

from openrlhf_purm.methods.base import Labels, Prediction, preference_loss
from openrlhf_purm.methods.bt import BradleyTerry


class Margin(BradleyTerry):
    """The loss is −log S(Δ − g), where g is `scale` times the data's margin."""

    needs_margin = True

    def __init__(self, width: int, *, scale: float = 1.0) -> None:
        super().__init__(width)
        self.scale = scale

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        return preference_loss(chosen.mean - rejected.mean - self.scale * labels.margin, labels.target)
