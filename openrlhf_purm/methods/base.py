"""What every method is: a head on the pooled hidden state, and a loss."""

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
    """What a head says about n samples, in its own raw units."""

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
    """What the data says about n pairs."""

    target: Tensor
    """[n] The probability that the chosen response is the better: 1, unless the method made the pair or its label."""
    margin: Tensor
    """[n] How much better, where the data has ratings."""
    lengths: Tensor
    """[n, 2] Tokens in the chosen and the rejected sample."""
    index: Tensor
    """[n] Each pair's place in the training data."""

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*(column[index] for column in vars(self).values()))


class Method(nn.Module):
    """A head and its loss. The keyword arguments of `__init__` are its `--rm.options`."""

    frozen_lr: ClassVar[float] = 1e-3
    """The default learning rate on a frozen backbone's standardised states."""
    teacher: ClassVar[str | None] = None
    """A method that is trained first, and whose probabilities become this one's targets."""
    needs_margin: ClassVar[bool] = False
    backbones: int = 1
    """How many backbones feed the head. Their states come side by side."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, hidden: Tensor) -> Prediction:
        """Reads pooled hidden states, [n, width] in fp32."""
        raise NotImplementedError

    def log_prob(self, chosen: Prediction, rejected: Prediction) -> Tensor:
        """log p(chosen ≻ rejected) = log S(Δ)"""
        return F.logsigmoid(chosen.mean - rejected.mean)

    def loss(self, chosen: Prediction, rejected: Prediction, labels: Labels) -> Tensor:
        """The loss of each pair, or of them all, before the regularizer. By default it is the cross-entropy."""
        return -torch.lerp(self.log_prob(rejected, chosen), self.log_prob(chosen, rejected), labels.target)

    def augment(self, pairs: Iterator[Pair], rng: Random) -> Iterator[Pair]:
        """The pairs to train on."""
        return pairs

    def finish(self, hidden: Tensor) -> None:
        """Sees the training samples once training is over."""

    def linear_weights(self) -> Tensor | None:
        """[width] w, if the reward is wᵀh plus a constant. `purm export` needs it."""
        return None

    def objective(self, hidden: Tensor, labels: Labels) -> Tensor:
        """What training minimises, given [n, 2, width] hidden states with the chosen sample's first."""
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
    """A last layer that starts with no opinion, so that nothing random has to be unlearned."""
    layer = Linear(inputs, outputs, bias=bias)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.zero_()
    return layer
