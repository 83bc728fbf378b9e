"""Answers OpenRLHF's reward requests."""

import asyncio
import logging
import math
from operator import attrgetter
from typing import Any

from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import ScoreError
from openrlhf_purm.model.reward_model import RewardModel
from openrlhf_purm.model.tokenizer import load_tokenizer
from openrlhf_purm.plugins import load_attribute
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.penalty import Penalty
from openrlhf_purm.reward.rule import one_number
from openrlhf_purm.reward.watchdog import exit_if_the_gpu_fails, watchdog
from openrlhf_purm.serving.app import RewardRequest
from openrlhf_purm.serving.blocks import Blocks
from openrlhf_purm.serving.config import ServeConfig

log = logging.getLogger(__name__)

_LOGGED = ("proxy_reward", "uncertainty", "penalty", "prompt_cut", "response_cut")


class RewardService:
    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self.rule = load_attribute(config.rule, "reward_func") if config.rule else None
        model = RewardModel.from_pretrained(config.reward.model_name_or_path, runtime=config.reward)
        penalty = Penalty(model.calibration, config.penalty)
        price = Blocks(penalty, config.block_size, config.state_file) if penalty.follows_run else penalty
        if config.state_file and not penalty.follows_run:
            log.warning(f"{penalty.config.uncertainty} has no state, so --state_file does nothing")
        score = watchdog(config.limit.batch_seconds)(lambda samples: price(model.score(samples)))
        prompt = attrgetter("prompt")  # OpenRLHF sends each sample as it finishes, in no order.
        self.proxy = Batcher(score, key=prompt)
        gold = config.gold.model_name_or_path
        self.gold = Batcher(exit_if_the_gpu_fails()(Gold.load(gold, config.gold)), key=prompt) if gold else None
        tokenizers = [model.tokenizer]
        if policy := config.actor.model_name_or_path:
            tokenizers.insert(0, load_tokenizer(policy, trust_remote_code=False))
        self.parser = QueryParser(tokenizers, config.data.input_template)
        blocks = f", advancing every {config.block_size:,} samples" if penalty.follows_run else ""
        log.info(f"ready: method {model.config.method}, {penalty}{blocks}")

    async def __call__(self, request: RewardRequest) -> dict[str, Any]:
        nothing: list[Any] = [None] * request.count
        if request.messages is not None:
            samples = list(map(Sample.from_messages, request.messages))
            prompts = ["\n\n".join(message.content for message in sample.prompt) + "\n\n" for sample in samples]
            queries = [prompt + sample.response for prompt, sample in zip(prompts, samples, strict=True)]
        else:
            queries, prompts = request.query or [], request.prompts or nothing
            samples = list(map(self.parser.from_query, queries, prompts))
        extras = zip(samples, request.tools or nothing, request.finished or nothing, strict=True)
        samples = [Sample(one.prompt, one.turns, tools, finished is not False) for one, tools, finished in extras]
        rows = list(zip(queries, prompts, request.labels or nothing, strict=True))
        rules = await asyncio.to_thread(lambda: [self._rule(*row) for row in rows]) if self.rule else nothing
        gold = asyncio.create_task(self.gold(samples)) if self.gold else None
        rewards = await self.proxy(samples)

        logs = {name: [float(getattr(reward, name)) for reward in rewards] for name in _LOGGED}
        if gold:  # OpenRLHF crashes on a missing key, so a gap in gold is NaN.
            logs["gold_reward"] = [math.nan if value is None else value for value in await gold]
        if self.rule:
            logs["rule_reward"] = rules
        totals = [self.config.reward.total(reward.reward, rule) for reward, rule in zip(rewards, rules, strict=True)]
        return {"rewards": totals, "scores": rules if self.rule else totals, "extra_logs": logs}

    def _rule(self, query: str, prompt: str | None, label: Any) -> float:
        """One sample at a time, as OpenRLHF calls it."""
        assert self.rule
        reply = self.rule([query], [prompt], [label])
        if not math.isfinite(reward := one_number(reply.get("rewards"))):
            raise ScoreError(f"--rule gave {reply!r:.60} for {query[-60:]!r}")
        return reward
