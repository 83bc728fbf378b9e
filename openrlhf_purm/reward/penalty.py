"""r − λ·u. A penalty needs a model's calibration but not its weights, so one owner can serve many workers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from openrlhf_purm.errors import ScoreError, UserError
from openrlhf_purm.model.score import Score, as_prediction
from openrlhf_purm.reward.config import PenaltyConfig, UncertaintyName
from openrlhf_purm.uncertainty.base import Uncertainty
from openrlhf_purm.uncertainty.calibration import Calibration
from openrlhf_purm.uncertainty.drift import Drift
from openrlhf_purm.uncertainty.excess import Excess
from openrlhf_purm.uncertainty.overlap import Overlap
from openrlhf_purm.uncertainty.posterior import Posterior
from openrlhf_purm.uncertainty.std import StandardDeviation

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reward:
    reward: float
    """proxy_reward − penalty: the only figure that a policy trains on."""
    proxy_reward: float
    uncertainty: float
    penalty: float
    """λ · uncertainty"""
    prompt_cut: int
    response_cut: int
    gold_reward: float | None = None


class Penalty:
    def __init__(
        self, calibration: Calibration | None, config: PenaltyConfig, default: UncertaintyName = "posterior"
    ) -> None:
        if calibration is None:
            raise UserError("this reward model has no uncertainty yet. Give it one: purm calibrate RM PAIRS --out OUT")
        name = config.uncertainty or default
        for setting, owner in {"window": "overlap", "trusted": "excess", "drift_rate": "drift"}.items():
            if name != owner and getattr(config, setting) != getattr(PenaltyConfig, setting):
                log.warning(f"--penalty.{setting} is for {owner}, and does nothing to {name}")
        self.uncertainty = _build(name, calibration, config)
        self.weight = self.uncertainty.default_weight if config.weight is None else config.weight
        origin = config.drift_origin if name == "drift" else 0
        self.config = replace(config, uncertainty=name, weight=self.weight, drift_origin=origin)

    def __str__(self) -> str:
        window = f" (window {self.config.window:,})" if "window" in self.uncertainty.state else ""
        units = "raw" if self.config.raw_units else "standardised"
        return f"uncertainty {self.config.uncertainty}{window}, λ = {self.weight:g}, {units} units"

    @property
    def follows_run(self) -> bool:
        return bool(self.uncertainty.state)

    def __call__(self, scores: Sequence[Score]) -> list[Reward]:
        """The reward of each sample. Changes nothing."""
        if not scores:
            return []
        measured = self.uncertainty(as_prediction(scores)) / (1 if self.config.raw_units else self.uncertainty.unit)
        if not measured.isfinite().all():
            raise ScoreError(f"the uncertainty of sample {int((~measured.isfinite()).nonzero()[0]) + 1} is not finite")
        rewards = [score.proxy_reward(self.config.raw_units) for score in scores]
        return [
            Reward(r - self.weight * u, r, u, self.weight * u, score.prompt_cut, score.response_cut)
            for score, r, u in zip(scores, rewards, measured.tolist(), strict=True)
        ]

    def observe(self, scores: Sequence[Score]) -> None:
        """Advances a penalty that follows the run by one step's rollouts."""
        if scores and self.follows_run:
            self.uncertainty.observe(as_prediction(scores))


def _build(name: UncertaintyName, calibration: Calibration, config: PenaltyConfig) -> Uncertainty:
    match name:
        case "excess":
            return Excess(calibration, config.trusted)
        case "posterior":
            return Posterior(calibration)
        case "drift":
            return Drift(calibration, config.drift_rate, config.drift_origin)
        case "overlap":
            return Overlap(calibration, config.window)
        case "std":
            return StandardDeviation(calibration)
        case "none":
            return Uncertainty(calibration)
    raise UserError(f"--penalty.uncertainty {name} is unknown. Choose from: {', '.join(get_args(UncertaintyName))}")
