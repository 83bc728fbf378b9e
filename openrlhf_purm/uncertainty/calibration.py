"""What a model remembers of its training data: the reference for rewards and for every uncertainty."""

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
    """The population's mean of √(zᵀH⁻¹z)."""
    population_mean: Tensor
    """[n] The raw reward of each distinct sample."""
    population_std: Tensor | None = None
    """[n] Its standard deviation, where the method has one."""

    @classmethod
    def fit(cls, samples: Prediction, pairs: Tensor, probabilities: Tensor) -> Self:
        """From predictions for distinct samples, [m, 2] indices of each pair's two, and its p(chosen ≻ rejected)."""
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
        """It stands for the whole model, since other weights or data give other rewards on the training samples."""
        parts = [self.population_mean, self.centre, self.posterior_root.diagonal()]  # A repair changes only the last.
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
    """W with WᵀW = (matrix + τI)⁻¹. The ridge τ is worth a tenth of an observation for each dimension."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype)
    ridge = matrix.diagonal().mean() * (0.1 * len(matrix) / count + 1e-4)
    return torch.linalg.solve_triangular(
        torch.linalg.cholesky(matrix + ridge * identity), identity, upper=False
    ).float()
