"""A reward model, its penalty and its gold, in one process."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from openrlhf_purm.model.reward_model import RewardModel, as_samples
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.penalty import Penalty, Reward


class PenalizedReward:
    """r − λ·u for each sample, with a gold model's score beside it.

    `model` and `gold` are reward models or their paths, and `gold` may also be a function of a list of samples.
    The keyword arguments are the fields of `PenaltyConfig`, such as `uncertainty` and `weight`.
    """

    def __init__(self, model: RewardModel | str | os.PathLike[str], gold: Any = None, **penalty: Any) -> None:
        self.model = model if isinstance(model, RewardModel) else RewardModel.from_pretrained(model)
        self.penalty = Penalty(self.model.calibration, PenaltyConfig(**penalty))
        gold = Gold.load(str(gold)) if isinstance(gold, str | os.PathLike) else gold
        self.gold = gold if gold is None or isinstance(gold, Gold) else Gold(gold)

    def __str__(self) -> str:
        return f"method {self.model.config.method}, {self.penalty}"

    def __call__(
        self, prompts: Sequence[Any], responses: Sequence[str] | None = None, *, step: bool = False
    ) -> list[Reward]:
        """Takes what `RewardModel.score` takes. With `step`, a penalty that follows the run sees the samples first."""
        samples = as_samples(prompts, responses)
        scores = self.model.score(samples)
        if step:
            self.penalty.observe(scores)
        rewards = self.penalty(scores)
        if not self.gold:
            return rewards
        return [replace(reward, gold_reward=gold) for reward, gold in zip(rewards, self.gold(samples), strict=True)]
