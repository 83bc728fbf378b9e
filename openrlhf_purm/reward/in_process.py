"""Runs the reward models, the pipeline and gold in one process, for the Python interface, the server and TRL."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from openrlhf_purm.data.sample import Sample
from openrlhf_purm.data.samples import as_samples, read_samples
from openrlhf_purm.model.config import RuntimeConfig
from openrlhf_purm.model.reward_model import DEFAULT_RUNTIME, RewardModel
from openrlhf_purm.model.score import Score
from openrlhf_purm.reward.config import GoldConfig, PenaltyConfig, name_models
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.pipeline import Reward, RewardPipeline, Scored, State

log = logging.getLogger(__name__)


class RewardModels(dict[str, RewardModel]):
    """One or more reward models, by their names in the logs."""

    @classmethod
    def load(cls, models: Any, runtime: RuntimeConfig = DEFAULT_RUNTIME) -> "RewardModels":
        """Loads from a model, a path, a list of paths, or a dictionary of models or paths."""
        if isinstance(models, list | tuple):
            models = name_models(list(map(str, models)))
        named = models if isinstance(models, Mapping) else {"reward": models}
        return cls(
            (name, model if isinstance(model, RewardModel) else RewardModel.from_pretrained(model, runtime=runtime))
            for name, model in named.items()
        )

    def usable(self, penalty: PenaltyConfig) -> PenaltyConfig:
        """Returns the penalty, but turns off the default one if any model is uncalibrated and so has no uncertainty."""
        if (
            all(model.calibration for model in self.values())
            or penalty.uncertainty
            or penalty.shaping
            or penalty.weight
        ):
            return penalty
        log.warning("the reward model has no calibration, so rewards are raw and have no penalty. See `purm calibrate`")
        return replace(penalty, uncertainty="none")

    def score(self, samples: Sequence[Sample], progress: Callable[[int], object] = int) -> list[tuple[Score, ...]]:
        return list(zip(*(model.score(samples, progress=progress) for model in self.values()), strict=True))


class PenalizedReward:
    """Computes r − λ·u for each sample and, optionally, a gold score.

    `model` is a reward model, its path, or a dictionary of several, whose rewards are summed with the weights in
    `model_weight`. `gold` is a model, a path, or a function that scores a list of samples. The other keywords are the
    `--penalty` flags, such as `uncertainty` and `weight`.
    """

    def __init__(
        self,
        model: Any,
        gold: Any = None,
        *,
        model_weight: float | Sequence[float] = 1.0,
        rule_weight: float = 1.0,
        **penalty: Any,
    ) -> None:
        self.models = RewardModels.load(model)
        calibrations = {name: one.calibration for name, one in self.models.items()}
        weights = model_weight if isinstance(model_weight, Sequence) else [model_weight]
        self.pipeline = RewardPipeline(calibrations, PenaltyConfig.of(**penalty), weights, rule_weight)
        gold = Gold.load(GoldConfig(model_name_or_path=str(gold))) if isinstance(gold, str | os.PathLike) else gold
        self.gold = gold if gold is None or isinstance(gold, Gold) else Gold(gold)
        if reference := self.pipeline.config.reference:
            self.pipeline.start_from(self.score(list(read_samples(reference))))

    def __str__(self) -> str:
        return f"method {' and '.join(model.config.method for model in self.models.values())}, {self.pipeline}"

    def __call__(
        self, prompts: Sequence[Any], responses: Sequence[Any] | None = None, *, step: bool = False
    ) -> list[Reward]:
        """Returns a `Reward` for each sample. The samples are given as for `RewardModel.score`.

        With `step=True`, they count as one training step and update the state of a stateful penalty, such as drift.
        """
        samples = as_samples(prompts, responses)
        return self.with_gold(samples, (self.pipeline.step if step else self.pipeline)(self.score(samples)))

    def score(self, samples: Sequence[Sample], progress: Callable[[int], object] = int) -> list[Scored]:
        return list(map(Scored, samples, self.models.score(samples, progress)))

    def with_gold(self, samples: Sequence[Sample], rewards: list[Reward]) -> list[Reward]:
        if not self.gold:
            return rewards
        return [replace(reward, gold_reward=gold) for reward, gold in zip(rewards, self.gold(samples), strict=True)]

    def state_dict(self) -> State:
        return self.pipeline.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.pipeline.load_state_dict(state)
