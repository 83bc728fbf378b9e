"""Bradley–Terry."""

from torch import Tensor

from openrlhf_purm.methods.base import Method, Prediction, zero_linear


class BradleyTerry(Method):
    """r = wᵀh, and the loss is −log S(r₁ − r₂)."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.score = zero_linear(width, 1)

    def forward(self, hidden: Tensor) -> Prediction:
        return Prediction(self.score(hidden).squeeze(-1), hidden)

    def linear_weights(self) -> Tensor:
        return self.score.weight[0]
