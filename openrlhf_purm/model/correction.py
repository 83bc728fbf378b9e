"""The change that a repair makes to a reward. It is applied after the head, so it works with every method."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model.text_figures import text_figures


@dataclass(frozen=True)
class Correction:
    """The raw reward becomes scale · r + feature_weightsᵀz + text_weightsᵀt + offset.

    z is the input of the head's last layer, and t holds the features of the response's text, from `text_figures`.
    """

    scale: Tensor
    feature_weights: Tensor
    text_weights: Tensor
    offset: Tensor

    def __call__(self, prediction: Prediction) -> Tensor:
        """[n] The corrected reward, without the part that needs the text."""
        return self.scale * prediction.mean + prediction.features @ self.feature_weights + self.offset

    def for_text(self, samples: Sequence[Sample]) -> Tensor:
        """[n] The part of the correction that depends on the responses' text."""
        return text_figures(samples) @ self.text_weights if self.reads_text else torch.zeros(len(samples))

    @property
    def reads_text(self) -> bool:
        return bool(self.text_weights.any())

    def after(self, earlier: Self | None) -> Self:
        """Returns one correction that has the effect of applying `earlier` and then this one."""
        if earlier is None:
            return self
        _, *added = (
            own + self.scale * old for own, old in zip(*(vars(c).values() for c in (self, earlier)), strict=True)
        )
        return type(self)(self.scale * earlier.scale, *added)

    def save(self, path: Path) -> None:
        save_file({name: tensor.clone() for name, tensor in vars(self).items()}, path)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls(**{name: tensor.clone() for name, tensor in load_file(path).items()})
