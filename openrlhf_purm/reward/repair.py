"""Corrects a reward model with new labels, without training its backbone, and chooses which pairs to label.

The correction is linear in φ = [z, r, t], where z is the last layer's input, r is the model's own reward and t is a set
of text features. The prior on the weights of z is the model's posterior from training, so a few labels barely move
them. The priors on the other weights are wide, so a few labels are enough to rescale r, or to penalise repetition or an
overused word.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import require
from openrlhf_purm.methods.base import Prediction
from openrlhf_purm.model.correction import Correction
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.text_figures import BUCKETS, WIDTH, text_figures
from openrlhf_purm.onednn import linear
from openrlhf_purm.reward.logistic import fit_logistic
from openrlhf_purm.uncertainty import Calibration


class Prior(NamedTuple):
    """The prior standard deviation of each group of weights in the correction."""

    features: float = 1.0
    """For the weights of z, as a multiple of their posterior standard deviation."""
    reward: float = 0.5
    """For the weight of r."""
    text: Sequence[float] = (5.0, 5.0, 3.0, 1.0, 1.0)
    """For the weights of the named text features, in logits per unit of each feature."""
    words: float = 1.0


DEFAULT_PRIOR = Prior()


def pair_key(first: Sample, second: Sample) -> int:
    """Returns a hash of a pair that is the same in either order, and in every process."""
    text = json.dumps(sorted(json.dumps([sample.context, sample.turns]) for sample in (first, second)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


class Repair:
    def __init__(self, calibration: Calibration | None, prior: Prior = DEFAULT_PRIOR) -> None:
        require(
            calibration,
            "this reward model is not calibrated, so it has no uncertainty. Run: purm calibrate RM PAIRS --out OUT",
        )
        assert calibration
        self.calibration, self.prior, self.width = calibration, prior, len(calibration.centre)
        self.spreads = torch.tensor([prior.reward, *prior.text, *[prior.words] * BUCKETS])
        size = self.width + len(self.spreads)
        self.state = {
            "keys": torch.empty(0, dtype=torch.int64),
            "differences": torch.empty(0, size),  # Each pair's difference in φ, scaled so that the prior is N(0, I).
            "gaps": torch.empty(0),
            "targets": torch.empty(0),
            "fit": torch.zeros(size),
            "text_centre": torch.empty(0, WIDTH),  # The mean text features of the first samples seen.
            "course": torch.empty(0, size),  # Each step's mean φ.
        }
        self._weights = torch.zeros(size)

    def __call__(self, prediction: Prediction, samples: Sequence[Sample]) -> Tensor:
        """Returns the correction to add to each raw reward, [n], without changing the state."""
        if not len(self.state["keys"]):
            return torch.zeros(len(samples))
        return self._design(prediction, samples) @ self._weights

    def choose(
        self, prediction: Prediction, samples: Sequence[Sample], count: int, asked: Collection[int] = ()
    ) -> list[tuple[int, int]]:
        """Returns the same-prompt pairs whose labels would be most informative.

        Pairs are ranked by p(1 − p) · Var[Δ], and every prompt gets one pair before any prompt gets a second. Pairs
        that are labelled or in `asked` are skipped.
        """
        design = self._design(prediction, samples)
        rewards, whitened = prediction.mean + design @ self._weights, self._whiten(design)
        explained = self._explained(whitened)
        groups: defaultdict[object, dict[Sample, int]] = defaultdict(dict)
        for index, sample in enumerate(samples):
            groups[sample.context].setdefault(sample, index)
        known, ranked = {*asked, *self.state["keys"].tolist()}, []
        for group in groups.values():
            rows = torch.tensor(list(group.values()))
            variances = torch.pdist(whitened[rows]).square() - torch.pdist(explained[rows]).square()
            pairs = rows[torch.triu_indices(len(rows), len(rows), 1)]
            p = torch.sigmoid(rewards[pairs[0]] - rewards[pairs[1]])
            values, order = (p * (1 - p) * variances).sort(descending=True)
            ranked.append(zip(values.tolist(), map(tuple, pairs.T[order].tolist()), strict=True))

        chosen: list[tuple[int, int]] = []
        while len(chosen) < count:
            fresh = (
                next((one for one in group if pair_key(*(samples[i] for i in one[1])) not in known), None)
                for group in ranked
            )
            if not (best := sorted(filter(None, fresh), reverse=True)):
                break
            chosen += [pair for _, pair in best]
        return chosen[:count]

    def learn(self, prediction: Prediction, samples: Sequence[Sample], targets: Sequence[float]) -> None:
        """Adds labels and refits. Consecutive samples form a pair, and a target is p(its first sample is better)."""
        self._centre_on(samples)
        design = self._design(prediction, samples)
        new = {
            "keys": torch.tensor(list(map(pair_key, samples[0::2], samples[1::2]))),
            "differences": self._whiten(design[0::2] - design[1::2]),
            "gaps": prediction.mean[0::2] - prediction.mean[1::2],
            "targets": torch.tensor(targets, dtype=torch.float32),
        }
        state = self.state | {name: torch.cat([self.state[name], rows]) for name, rows in new.items()}
        fit = fit_logistic(state["differences"], state["gaps"], state["targets"], start=state["fit"])
        self.restore(state | {"fit": fit})

    def observe(self, prediction: Prediction, samples: Sequence[Sample]) -> None:
        """Records the mean φ of one step's rollouts."""
        self._centre_on(samples)
        self.state["course"] = torch.cat([self.state["course"], self._design(prediction, samples).mean(0)[None]])

    @property
    def course(self) -> list[float]:
        """Each step's mean reward, recomputed with the latest repair, in standard deviations."""
        steps = self.state["course"]
        return ((steps[:, self.width] + steps @ self._weights) / self.calibration.reward_std).tolist()

    def applied_to(self, model: RewardModel) -> RewardModel:
        """Returns a model that shares this one's weights and gives the repaired rewards.

        Its posterior includes the new labels, so its uncertainty is lower near the labelled pairs.
        """
        features, (slope,), text = self._weights.split([self.width, 1, WIDTH])
        rows = self._information()[:, : self.width].double() / self.prior.features
        factor = torch.linalg.cholesky(rows.T @ rows + torch.eye(self.width))
        root = torch.linalg.solve_triangular(factor, self.calibration.posterior_root.double(), upper=False)
        correction = Correction(1 + slope, features, text, -self._centre @ self._weights)
        repaired = model.corrected(correction, repair_pairs=len(rows))
        repaired.calibration = replace(self.calibration, posterior_root=root.float())
        return repaired

    def restore(self, state: dict[str, Tensor]) -> None:
        self.state, (features, others) = state, state["fit"].split([self.width, len(self.spreads)])
        features = self.prior.features * features @ self.calibration.posterior_root
        self._weights = torch.cat([features, others * self.spreads])

    def _centre_on(self, samples: Sequence[Sample]) -> None:
        if not len(self.state["text_centre"]):
            self.state["text_centre"] = text_figures(samples).mean(0, keepdim=True)

    @property
    def _centre(self) -> Tensor:
        return torch.cat(
            [self.calibration.centre, self.calibration.reward_mean[None], self.state["text_centre"].sum(0)]
        )

    def _design(self, prediction: Prediction, samples: Sequence[Sample]) -> Tensor:
        """[n, size] φ, centred."""
        return torch.column_stack([prediction.features, prediction.mean, text_figures(samples)]) - self._centre

    def _whiten(self, design: Tensor) -> Tensor:
        features = linear(design[:, : self.width].contiguous(), self.calibration.posterior_root, None)
        return torch.cat([self.prior.features * features, design[:, self.width :] * self.spreads], dim=1)

    def _information(self) -> Tensor:
        """R, such that the labels add RᵀR to the Hessian."""
        p = torch.sigmoid(self.state["gaps"] + self.state["differences"] @ self.state["fit"])
        return self.state["differences"] * (p * (1 - p)).sqrt()[:, None]

    def _explained(self, whitened: Tensor) -> Tensor:
        """E, such that the labels have lowered the variance of a pair's Δ by ‖E₁ − E₂‖² (Woodbury's identity)."""
        rows = self._information()
        if len(rows) > rows.shape[1]:  # QR gives a smaller matrix with the same RᵀR.
            rows = torch.linalg.qr(rows, mode="r").R
        root = torch.linalg.cholesky((rows @ rows.T).double() + torch.eye(len(rows))).float()
        return torch.linalg.solve_triangular(root, rows @ whitened.T, upper=False).T.contiguous()
