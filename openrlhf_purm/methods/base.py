"""The base class of methods. A method is a head on the pooled hidden state, together with a loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from random import Random
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from openrlhf_purm.data.sample import Pair
from openrlhf_purm.onednn import linear


@dataclass(frozen=True)
class Prediction:
    """A head's output for n samples, in raw (not standardised) units."""

    mean: Tensor
    """[n] The reward."""
    features: Tensor
    """[n, D] The input of the last linear layer."""
    std: Tensor | None = None
    """[n] The method's own standard deviation."""
    regularizer: Tensor | None = None
    """[n] Added to the loss."""
    parts: Tensor | None = None
    """[n, …] Anything else that the loss needs, such as the reward of each head."""

    def __getitem__(self, index: Any) -> Self:
        values = (getattr(self, field.name) for field in fields(self))
        return type(self)(*(None if value is None else value[index] for value in values))  # type: ignore[arg-type]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(None if column[0] is None else torch.cat(column) for column in columns))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Labels:
    """The training targets and metadata of n pairs."""

    target: Tensor
    """[n] The probability that the chosen response is better. It is 1 unless the method made the pair or its label."""
    margin: Tensor
    """[n] How much better the chosen response is, if the data has ratings."""
    lengths: Tensor
    """[n, 2] The number of tokens in the chosen and in the rejected sample."""
    index: Tensor
    """[n] Each pair's index in the training data."""

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(column[index] for column in vars(self).values()))


class Method(nn.Module):
    """A head and its loss. The keyword arguments of `__init__` are its `--rm.options`."""

    frozen_lr: ClassVar[float] = 1e-3
    """The default learning rate when the backbone is frozen and the head trains on standardised hidden states."""
    teacher: ClassVar[str | None] = None
    """The name of a method to train first. Its preference probabilities become this method's targets."""
    needs_margin: ClassVar[bool] = False
    backbones: int = 1
    """The number of backbones that feed the head. Their hidden states are concatenated."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, hidden: Tensor) -> Prediction:
        """Computes the prediction from pooled hidden states, which are [n, width] in fp32."""
        raise NotImplementedError

    def log_prob(self, chosen: Prediction, rejected: Prediction) -> Tensor:
        """log p(chosen ≻ rejected) = log S(Δ), where S is the sigmoid and Δ the difference between the two rewards."""
        return F.logsigmoid(chosen.mean - rejected.mean)

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        """Returns the loss per pair or for the batch, without the regularizer. The default is the cross-entropy."""
        return -torch.lerp(self.log_prob(rejected, chosen), self.log_prob(chosen, rejected), labels.target)

    def augment(self, pairs: Iterator[Pair], rng: Random) -> Iterator[Pair]:
        """Returns the pairs to train on. Override it to add synthetic pairs."""
        return pairs

    def finish(self, hidden: Tensor) -> None:
        """A hook that is called after training, with the hidden states of the training samples."""

    def linear_weights(self) -> Tensor | None:
        """Returns w, [width], if the reward is wᵀh plus a constant, and otherwise None. `purm export` needs it."""
        return None

    def objective(self, hidden: Tensor, labels: Labels) -> Tensor:
        """Returns the total training loss for [n, 2, width] hidden states, with the chosen sample first in each
        pair."""
        prediction = self(hidden.flatten(0, 1))
        loss = self.loss(prediction[0::2], prediction[1::2], labels).mean()
        return loss if prediction.regularizer is None else loss + prediction.regularizer.mean()


class Linear(nn.Linear):
    """A linear layer that computes in fp32, even after DeepSpeed has cast its weights."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight.float(), None if self.bias is None else self.bias.float())


def preference_loss(gap: Tensor, target: Tensor) -> Tensor:
    """−t log S(Δ) − (1 − t) log S(−Δ), where the target t is 1 for a win and ½ for a tie."""
    return -torch.lerp(F.logsigmoid(-gap), F.logsigmoid(gap), target)


def zero_linear(inputs: int, outputs: int, bias: bool = False) -> Linear:
    """Returns a linear layer initialised to zero, so that training does not have to undo a random initial reward."""
    layer = Linear(inputs, outputs, bias=bias)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.zero_()
    return layer
