"""Statistics of a model on its training data, used to standardise rewards and to compute every uncertainty.

The distinct samples that they are computed on are called the reference population.
"""

import hashlib
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from openrlhf_purm.errors import UserError
from openrlhf_purm.methods.base import Prediction


@dataclass(frozen=True)
class Calibration:
    reward_mean: Tensor
    reward_std: Tensor
    centre: Tensor
    """[D] The mean of the features."""
    covariance_root: Tensor
    """[D, D] W, such that WᵀW = Σ⁻¹ for the covariance Σ of the features."""
    posterior_root: Tensor
    """[D, D] W, such that WᵀW = H⁻¹ for the Hessian H of the last layer's loss."""
    typical_posterior: Tensor
    """The mean of √(zᵀH⁻¹z) over the reference population, where z is a sample's centred features."""
    population_mean: Tensor
    """[n] The raw reward of each distinct sample."""
    population_std: Tensor | None = None
    """[n] The standard deviation of each sample's reward, if the method predicts one."""

    @classmethod
    def fit(cls, samples: Prediction, pairs: Tensor, probabilities: Tensor) -> Self:
        """Computes the statistics from the predictions for the distinct samples.

        `pairs` [m, 2] indexes each pair's chosen and rejected sample, and `probabilities` [m] is p(chosen ≻ rejected).
        """
        mean, features = samples.mean.cpu(), samples.features.cpu()
        if not (mean.isfinite().all() and features.isfinite().all()):
            raise UserError("the model gives NaN or infinity on its training data. Try a lower --adam.lr")
        if not mean.std() > 0:
            raise UserError("the model gives every sample the same reward. It needs more pairs or more training")
        centre = features.mean(0)
        z = features - centre

        hessian = torch.zeros(len(centre), len(centre), dtype=torch.float64)
        for block, p in zip(pairs.split(4096), probabilities.double().split(4096), strict=True):
            d = (z[block[:, 0]] - z[block[:, 1]]).double()
            hessian += (d.T * (p * (1 - p)).clamp(min=1e-6)) @ d
        covariance = sum((block.double().T @ block.double() for block in z.split(4096)), torch.zeros_like(hessian))

        posterior_root = _inverse_root(hessian, len(pairs))
        return cls(
            reward_mean=mean.mean(),
            reward_std=mean.std(),
            centre=centre,
            covariance_root=_inverse_root(covariance / len(z), len(z)),
            posterior_root=posterior_root,
            typical_posterior=(z @ posterior_root.T).norm(dim=-1).mean(),
            population_mean=mean,
            population_std=None if samples.std is None else samples.std.cpu(),
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash that identifies the model. Other weights or data would give other rewards on the training samples."""
        # A repair changes only `posterior_root`, so that must be part of the hash.
        parts = [self.population_mean, self.centre, self.posterior_root.diagonal()]
        return hashlib.sha256(torch.cat(parts).numpy().tobytes()).hexdigest()[:32]

    def standardize(self, reward: Tensor) -> Tensor:
        return (reward - self.reward_mean) / self.reward_std

    def save(self, path: Path) -> None:
        tensors = {field.name: getattr(self, field.name) for field in fields(self)}
        save_file({name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}, path)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls(**{name: tensor.clone() for name, tensor in load_file(path).items()})


def _inverse_root(matrix: Tensor, count: int) -> Tensor:
    """Returns W with WᵀW = (matrix + τI)⁻¹, for a [D, D] matrix that was estimated from `count` observations.

    The ridge is τ = mean(diag(matrix)) · (0.1 · D / count + 1e-4). One observation contributes mean(diag(matrix)) /
    count to an average diagonal entry, so the first term equals 0.1 · D extra observations spread evenly over all
    directions. It keeps the inverse bounded in directions that the data does not cover, and fades as the data grows.
    The second term keeps the matrix well conditioned however large `count` is.
    """
    identity = torch.eye(len(matrix), dtype=matrix.dtype)
    ridge = matrix.diagonal().mean() * (0.1 * len(matrix) / count + 1e-4)
    return torch.linalg.solve_triangular(
        torch.linalg.cholesky(matrix + ridge * identity), identity, upper=False
    ).float()
