"""Answers OpenRLHF's reward requests, whatever carries them."""

import asyncio
import logging
import math
from typing import Any

from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.model.backbone import load_tokenizer
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.score import Score
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.penalty import Penalty, Reward
from openrlhf_purm.serving.config import ServeConfig

log = logging.getLogger(__name__)


class RewardService:
    def __init__(self, config: ServeConfig) -> None:
        self.model = RewardModel.from_pretrained(config.reward.model_name_or_path, runtime=config.reward)
        self.penalty = Penalty(self.model.calibration, config.penalty)
        self.proxy = Batcher(self._rewards)
        gold = config.gold.model_name_or_path
        self.gold = Batcher(Gold.load(gold, config.gold)) if gold else None
        tokenizers = [self.model.tokenizer]
        if policy := config.actor.model_name_or_path:
            tokenizers.insert(0, load_tokenizer(policy, trust_remote_code=False))
        self.parser = QueryParser(tokenizers)
        self.block_size = config.block_size
        self.block: list[Score] = []
        blocks = f", advancing every {self.block_size:,} samples" if self.penalty.follows_run else ""
        log.info(f"ready: method {self.model.config.method}, {self.penalty}{blocks}")

    async def __call__(self, queries: list[str], prompts: list[str] | None) -> dict[str, Any]:
        samples = [self.parser.from_query(query, prompts[i] if prompts else None) for i, query in enumerate(queries)]
        gold = asyncio.create_task(self.gold(samples)) if self.gold else None
        rewards = await self.proxy(samples)
        names = ("proxy_reward", "uncertainty", "penalty", "prompt_cut", "response_cut")
        logs = {name: [float(getattr(reward, name)) for reward in rewards] for name in names}
        if gold:  # OpenRLHF crashes on a missing key, so a gap in gold is NaN.
            logs["gold_reward"] = [math.nan if value is None else value for value in await gold]
        values = [reward.reward for reward in rewards]
        return {"rewards": values, "scores": values, "extra_logs": logs}

    def _rewards(self, samples: list[Sample]) -> list[Reward]:
        scores = self.model.score(samples)
        if not self.penalty.follows_run:
            return self.penalty(scores)
        # HTTP carries no step, so every sample of a block is measured against the blocks before it.
        rewards: list[Reward] = []
        while scores:
            room = self.block_size - len(self.block)
            rewards += self.penalty(scores[:room])
            self.block, scores = self.block + scores[:room], scores[room:]
            if len(self.block) == self.block_size:
                self.penalty.observe(self.block)
                self.block = []
        return rewards
