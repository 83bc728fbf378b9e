"""Translates requests into samples for the pipeline, and its rewards into replies."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.queries import QueryParser
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import ScoreError
from openrlhf_purm.model.tokenizer import load_tokenizer
from openrlhf_purm.plugins import load_attribute
from openrlhf_purm.reward.batcher import Batcher
from openrlhf_purm.reward.gold import Gold
from openrlhf_purm.reward.in_process import PenalizedReward, RewardModels
from openrlhf_purm.reward.pipeline import Reward, Scored
from openrlhf_purm.reward.rule import one_number
from openrlhf_purm.reward.watchdog import exit_if_the_gpu_fails, watchdog
from openrlhf_purm.serving.config import ServeConfig
from openrlhf_purm.serving.protocol import Body, ClassifyRequest, RewardRequest
from openrlhf_purm.serving.state_file import StateFile

log = logging.getLogger(__name__)


PART = 128
"""A large request is scored this many samples at a time, so that it can be cancelled and does not block others."""


class Arrival(NamedTuple):
    scored: Scored
    step: int | None
    training: bool


class RewardService:
    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self.rule = load_attribute(config.rule, "reward_func") if config.rule else None
        models = RewardModels.load(config.reward.models, config.reward)
        weights: dict[str, Any] = {"model_weight": config.reward.model_weight, "rule_weight": config.reward.rule_weight}
        self.reward = PenalizedReward(models, **weights, **vars(models.usable(config.penalty)))
        self.pipeline = self.reward.pipeline
        self.state = None
        if self.pipeline.follows_run:
            self.state = StateFile(self.pipeline, config.state_file, config.port, config.fresh_state)
        elif config.state_file:
            log.warning("this penalty has no state, so --state_file does nothing")

        prompt = attrgetter("prompt")  # OpenRLHF sends each sample as it finishes, in no order.
        self.score, self.rewards = Batcher(self._score, key=prompt), Batcher(self._reward)
        gold = config.gold.model_name_or_path
        self.gold = Batcher(exit_if_the_gpu_fails()(Gold.load(config.gold)), key=prompt) if gold else None
        tokenizers = [model.tokenizer for model in models.values()]
        if policy := config.actor.model_name_or_path:
            tokenizers.insert(0, load_tokenizer(policy, trust_remote_code=False))
        self.parser = QueryParser(tokenizers, config.data.input_template)
        blocks = f", with a step of {config.block_size:,} samples" if self.state else ""
        log.info(f"ready: {self.reward}{blocks}")

    async def get_reward(self, request: RewardRequest) -> tuple[dict[str, Any], list[Reward]]:
        samples, rules = await _soon(request.count > 1 or bool(self.rule), self._read, request)
        _, rewards = await self._answer(request, samples, rules)
        figures = [reward.figures() for reward in rewards]
        names = [name for name in (figures[0] if figures else ()) if name not in ("reward", "gold_reward")]
        # OpenRLHF crashes on a missing key, so a missing gold score is sent as NaN.
        names += ["gold_reward"] * bool(self.gold)
        logs = {name: [float(one.get(name, math.nan)) for one in figures] for name in names}
        totals = [reward.reward for reward in rewards]
        return {"rewards": totals, "scores": rules if self.rule else totals, "extra_logs": logs}, rewards

    async def classify(self, request: ClassifyRequest) -> tuple[dict[str, Any], list[Reward]]:
        def read() -> list[Sample]:
            if request.messages is None:
                return list(map(self.parser.from_text, request.texts))
            return [Sample.from_messages(request.messages, request.tools)]

        samples = await _soon(request.count > 1, read)
        scored, rewards = await self._answer(request, samples, [None] * len(samples))
        tokens = sum(score.tokens for item in scored for score in item.scores)
        data = [
            {"index": n, "label": "reward", "probs": [one.reward], "num_classes": 1} for n, one in enumerate(rewards)
        ]
        return {
            "id": f"classify-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": request.model or ",".join(self.reward.models),
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0},
        }, rewards

    def save_state(self) -> None:
        if self.state:
            self.state.save()

    async def _answer(
        self, request: Body, samples: list[Sample], rules: Sequence[float | None]
    ) -> tuple[list[Scored], list[Reward]]:
        gold = asyncio.ensure_future(_in_parts(self.gold, samples)) if self.gold else None
        try:
            scores = await _in_parts(self.score, samples)
            scored = list(map(Scored, samples, scores, rules))
            rewards = await self.rewards([Arrival(item, request.step, request.training) for item in scored])
            if gold:
                rewards = [replace(one, gold_reward=value) for one, value in zip(rewards, await gold, strict=True)]
        finally:
            if gold:
                gold.cancel()
        return scored, rewards

    def _score(self, samples: list[Sample]) -> Sequence[Any]:
        with watchdog(self.config.limit.batch_seconds) as after_each_pass:
            return self.reward.models.score(samples, after_each_pass)

    def _reward(self, arrivals: list[Arrival]) -> list[Reward]:
        """Computes rewards. A step ends when another `step` arrives or, if requests have none, after --block_size
        samples."""
        rewards: list[Reward] = []
        for (step, training), group in groupby(arrivals, key=lambda one: (one.step, one.training)):
            waiting = [one.scored for one in group]
            if step is not None:
                if self.pipeline.in_step and (not training or step != self.pipeline.step_name):
                    self._end_step()
                self.pipeline.step_name = step
            while (
                training and step is None and len(waiting) >= (room := self.config.block_size - self.pipeline.in_step)
            ):
                rewards += self.pipeline(waiting[: max(0, room)], training=True)
                waiting = waiting[max(0, room) :]
                self._end_step()
            rewards += self.pipeline(waiting, training)
        return rewards

    def _end_step(self) -> None:
        self.pipeline.end_step()
        self.save_state()

    def _read(self, request: RewardRequest) -> tuple[list[Sample], list[float | None]]:
        nothing: list[Any] = [None] * request.count
        if request.messages is not None:
            samples = list(map(Sample.from_messages, request.messages))
            prompts = ["".join(f"{message.content}\n\n" for message in sample.prompt) for sample in samples]
            queries = [prompt + sample.response for prompt, sample in zip(prompts, samples, strict=True)]
        else:
            queries, prompts = request.query or [], request.prompts or nothing
            samples = list(map(self.parser.from_query, queries, prompts))
        if request.tools or request.finished:
            extras = zip(samples, request.tools or nothing, request.finished or nothing, strict=True)
            samples = [Sample(one.prompt, one.turns, tools, finished is not False) for one, tools, finished in extras]
        return samples, list(map(self._rule, queries, prompts, request.labels or nothing)) if self.rule else nothing

    def _rule(self, query: str, prompt: str | None, label: Any) -> float:
        """Calls the user's reward function on one sample, as OpenRLHF does."""
        assert self.rule
        reply = self.rule([query], [prompt], [label])
        if not math.isfinite(reward := one_number(reply.get("rewards"))):
            raise ScoreError(f"--rule gave {reply!r:.60} for {query[-60:]!r}. Its `rewards` must be one finite number")
        return reward


async def _soon[T](slow: bool, function: Callable[..., T], *arguments: Any) -> T:
    """Runs slow work in a thread, so that the server stays responsive. Quick work runs directly, which costs less."""
    return await asyncio.to_thread(function, *arguments) if slow else function(*arguments)


async def _in_parts[T](batcher: Callable[[Sequence[Sample]], Awaitable[list[T]]], samples: list[Sample]) -> list[T]:
    found: dict[int, T] = {}
    for part in chunks(sorted(range(len(samples)), key=lambda index: samples[index].context), PART):
        found.update(zip(part, await batcher([samples[index] for index in part]), strict=True))
    return [found[index] for index in range(len(samples))]
