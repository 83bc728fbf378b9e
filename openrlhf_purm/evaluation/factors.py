"""Inspects and edits the factors of a BNRM reward, r = Σⱼ θⱼΦⱼ + b."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.methods.bnrm import BNRM, FLOOR
from openrlhf_purm.model.reward_model import RewardModel

MAIN_SHARE = 0.9


class Factors:
    def __init__(self, model: RewardModel) -> None:
        if not isinstance(model.head, BNRM):
            raise UserError(f"only BNRM has factors, and this model's method is {model.config.method}")
        self.model, self.head = model, model.head

    @property
    def weights(self) -> Tensor:
        """[K] Φ, in standard deviations of the reward for each unit of θ. A dead factor's is 0."""
        unit = self.model.calibration.reward_std if self.model.calibration else 1
        return self.head.phi_mean.detach().cpu().relu() / unit

    def describe(self, samples: Sequence[Sample], theta: Tensor | None) -> dict[str, Any]:
        """Describes each factor with a nonzero weight, sorted by its share of the variance or, without samples, by
        weight."""
        weights = self.weights
        live = weights.nonzero()[:, 0]
        columns = {"factor": live, "weight": weights[live]}
        summary: dict[str, Any] = {"factors": len(weights), "alive": len(live)}
        if theta is not None:
            theta = theta[:, live]
            parts = (theta - theta.mean(0)) * weights[live]
            # Each factor's covariance with the reward, divided by the reward's variance. These shares sum to 1.
            share = parts.T @ parts.sum(1) / parts.sum(1).square().sum()
            on = theta > FLOOR
            columns |= {"share": share, "active": on.float().mean(0), "length": length_correlations(samples, theta)}
            summary |= {
                "used": int(on.any(0).sum()),
                "main": int((share.sort(descending=True).values.cumsum(0) < MAIN_SHARE).sum()) + 1,
                "sparsity": 1 - float(on.float().mean()),
            }
        rows: list[dict[str, Any]] = [
            {name: column[index].item() for name, column in columns.items()} for index in range(len(live))
        ]
        if theta is not None:
            for row, top in zip(rows, theta.topk(min(3, len(theta)), dim=0).indices.T, strict=True):
                row["examples"] = [samples[index].response for index in top]
        return summary | {"each": sorted(rows, key=lambda row: -row.get("share", row["weight"]))}

    def explain(self, sample: Sample) -> dict[str, Any]:
        """Returns each factor's contribution to a sample's standardised reward. The contributions sum to that
        reward."""
        require(self.model.calibration, "calibrate the model first: purm calibrate RM PAIRS --out OUT")
        assert self.model.calibration
        (score,) = self.model.score([sample])
        require(
            not score.response_cut,
            "the response is over the model's length limit, so its reward cannot be split by factor. Shorten it",
        )
        parts = (torch.tensor(score.features) - self.model.calibration.centre) * self.weights
        order = [factor for factor in parts.abs().argsort(descending=True).tolist() if parts[factor]]
        return {"mean": score.mean, "parts": [{"factor": factor, "part": float(parts[factor])} for factor in order]}

    @torch.no_grad()
    def reweigh(self, multipliers: Mapping[int, float]) -> None:
        for factor, multiplier in multipliers.items():
            require(
                0 <= factor < len(self.weights), f"there is no factor {factor}: the last is {len(self.weights) - 1}"
            )
            require(0 <= multiplier < torch.inf, f"factor {factor} cannot be scaled by {multiplier}")
            self.head.phi_mean[factor] *= multiplier
        require(self.weights.any(), "that would switch off every factor")

    def prune(self) -> None:
        """Drops the factors that have no weight, which renumbers the others and changes no reward."""
        live = self.weights.nonzero()[:, 0]
        self.head.keep_factors(live)
        self.model.config.options = self.model.config.options | {"factors": len(live)}


def length_correlations(samples: Sequence[Sample], values: Tensor) -> Tensor:
    """Returns each column's correlation with response length in characters, [K]. A constant column gives 0."""
    lengths = torch.tensor([float(len(sample.response)) for sample in samples])
    spread = values - values.mean(0)
    found = torch.cosine_similarity(spread, (lengths - lengths.mean())[:, None], dim=0)
    return found * (values.amax(0) > values.amin(0))
