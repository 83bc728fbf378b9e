"""One reward model's penalty: λ·u, and any shaping. It needs the model's calibration, but not its weights."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from openrlhf_purm.errors import ScoreError, require
from openrlhf_purm.plugins import load_plugins
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.shaping import SHAPINGS, Shaping
from openrlhf_purm.uncertainty import UNCERTAINTIES, Calibration, Prediction, Uncertainty

log = logging.getLogger(__name__)

ALWAYS_LOGGED = "posterior"
"""The uncertainty that is logged when the penalty does not use one."""


class Parts(NamedTuple):
    """One reward model's reward, uncertainty and penalty for one sample."""

    proxy_reward: float
    uncertainty: float | None
    """None for a model that has not been calibrated."""
    penalty: float


def resolve(config: PenaltyConfig, default: str = "posterior") -> PenaltyConfig:
    """Fills in every name, weight and option. Resolving the result again changes nothing."""
    load_plugins()
    uncertainty, shaping = config.uncertainty or (None if config.shaping else default), config.shaping
    weight, shaping_weight = config.weight, config.shaping_weight
    if uncertainty in SHAPINGS:
        require(
            not shaping, f"{uncertainty} and {shaping} are both shapings, and only one can be used. Remove one of them"
        )
        uncertainty, shaping = None, uncertainty
    if uncertainty in (None, "none"):
        shaping_weight = weight if shaping_weight is None else shaping_weight
        uncertainty, weight = ALWAYS_LOGGED, 0.0
    assert uncertainty
    weight = UNCERTAINTIES.find(uncertainty).default_weight if weight is None else weight
    options = _own_options(UNCERTAINTIES, uncertainty, config)
    if shaping in (None, "none"):
        shaping = shaping_weight = None
    elif shaping:
        shaping_weight = SHAPINGS.find(shaping).default_weight if shaping_weight is None else shaping_weight
        options |= _own_options(SHAPINGS, shaping, config)
    for option in config.options.keys() - options.keys():
        _complain_of(option, named=bool(config.uncertainty or config.shaping))
    return replace(
        config, uncertainty=uncertainty, weight=weight, shaping=shaping, shaping_weight=shaping_weight, options=options
    )


def _own_options(registry: Any, name: str, config: PenaltyConfig) -> dict[str, Any]:
    return registry.resolve(
        name, {key: config.options[key] for key in registry.defaults(name) if key in config.options}
    )


def _complain_of(option: str, named: bool) -> None:
    """Reports an option that the chosen penalty does not use.

    If the user named a penalty, this is only a warning, because the option may come from a preset.
    """
    registries: list[Any] = [UNCERTAINTIES, SHAPINGS]
    owners = [f"{one.flag} {name}" for one in registries for name in one if option in one.defaults(name)]
    require(owners, f"there is no flag --penalty.{option}: no uncertainty or shaping has that option")
    require(named, f"--penalty.{option} would do nothing with the default penalty. To use it, add {owners[0]}")
    log.warning(f"--penalty.{option} is for {owners[0]}, and does nothing here")


class Penalty:
    def __init__(self, calibration: Calibration | None, config: PenaltyConfig) -> None:
        """`config` must have been passed through `resolve`."""
        require(
            calibration or not (config.weight or config.shaping_weight),
            "this reward model is not calibrated, so it has no uncertainty. Run: purm calibrate RM PAIRS --out OUT",
        )
        self.calibration, self.config = calibration, config
        self.uncertainty: Uncertainty | None = None
        self.shaping: Shaping | None = None
        if calibration:
            name = str(config.uncertainty)
            self.uncertainty = UNCERTAINTIES.build(name, _own_options(UNCERTAINTIES, name, config), calibration)
        if calibration and config.shaping:
            units = (float(calibration.reward_mean), float(calibration.reward_std)) if config.raw_units else (0.0, 1.0)
            self.shaping = SHAPINGS.build(config.shaping, _own_options(SHAPINGS, config.shaping, config), *units)

    @property
    def stateful(self) -> dict[str, Uncertainty | Shaping]:
        """The components that keep state between training steps."""
        parts = {"uncertainty": self.uncertainty, "shaping": self.shaping}
        return {name: part for name, part in parts.items() if part and part.state}

    def refuse_if_it_needs_a_run(self) -> None:
        """For commands that read files. Such an uncertainty would be 0 for every sample."""
        require(
            not (self.uncertainty and self.uncertainty.needs_run),
            f"{self.config.uncertainty} needs a training run. Use --penalty.uncertainty posterior to score files",
        )

    def __call__(self, prediction: Prediction, prompts: Tensor) -> list[Parts]:
        """Returns each sample's reward, uncertainty and penalty, without changing the state."""
        rewards = self._rewards(prediction)
        if not self.uncertainty:
            return [Parts(reward, None, 0.0) for reward in rewards.tolist()]
        measured = self.measure(prediction)
        penalties = (self.config.weight or 0) * measured.double()
        if self.shaping:
            penalties += (self.config.shaping_weight or 0) * self.shaping(rewards, prompts).double()
        if not penalties.isfinite().all():
            raise ScoreError(f"the penalty of sample {int((~penalties.isfinite()).nonzero()[0]) + 1} is not finite")
        return list(map(Parts, rewards.tolist(), measured.tolist(), penalties.tolist()))

    def measure(self, prediction: Prediction) -> Tensor:
        """Returns each sample's uncertainty, [n], standardised unless `raw_units` is set."""
        assert self.uncertainty
        return self.uncertainty(prediction) / (1 if self.config.raw_units else self.uncertainty.unit)

    def observe(self, prediction: Prediction, prompts: Tensor) -> None:
        if self.uncertainty:
            self.uncertainty.observe(prediction)
        if self.shaping:
            self.shaping.observe(self._rewards(prediction), prompts)

    def _rewards(self, prediction: Prediction) -> Tensor:
        if self.config.raw_units or not self.calibration:
            return prediction.mean
        return self.calibration.standardize(prediction.mean)
