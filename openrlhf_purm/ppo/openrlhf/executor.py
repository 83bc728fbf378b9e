"""Runs in each rollout actor: generates with OpenRLHF's executor or the user's, then has the samples scored."""

import asyncio
import copy
import math
import time
from collections.abc import Awaitable, Sequence
from typing import Any

from openrlhf.utils.agent import AgentExecutorBase, SingleTurnAgentExecutor

from openrlhf_purm.data.prompts import Prompt
from openrlhf_purm.data.rollouts import RolloutReader
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError, require
from openrlhf_purm.model.score import Score
from openrlhf_purm.plugins import load_attribute
from openrlhf_purm.ppo.openrlhf.run_context import Rollout, RunContext
from openrlhf_purm.ppo.workers.clients import RewardClient
from openrlhf_purm.reward.config import PenaltyConfig
from openrlhf_purm.reward.pipeline import RewardPipeline, Scored
from openrlhf_purm.reward.rule import finite_logs, one_number


class Siblings:
    """The samples of one prompt. They are scored in one call, so that the prompt is computed once."""

    def __init__(self) -> None:
        self.expected = 0
        self.samples: list[Sample] = []
        self.scores: asyncio.Future[tuple[list[Sequence[Score]], float]] = asyncio.get_running_loop().create_future()


class OwnReward(SingleTurnAgentExecutor):
    """OpenRLHF's single-turn executor, extended to keep the error of a reward function or URL, which it swallows."""

    error: Exception | None = None

    async def _fetch_rewards_via_func(self, *arguments: Any) -> Any:
        return await self._remember(super()._fetch_rewards_via_func(*arguments))

    async def _fetch_rewards_via_http(self, *arguments: Any) -> Any:
        return await self._remember(super()._fetch_rewards_via_http(*arguments))

    async def _remember(self, fetch: Awaitable[Any]) -> Any:
        try:
            return await fetch
        except Exception as error:
            self.error = error
            raise


class AgentExecutor(AgentExecutorBase):
    def __init__(self) -> None:
        context = RunContext.find()
        self.plan = plan = context.plan
        reward = plan.config.reward
        self.client = RewardClient(context.reward_workers, reward.restart_seconds)
        units = PenaltyConfig("none", raw_units=plan.config.penalty.raw_units)
        self.pipeline = RewardPipeline(dict.fromkeys(reward.models), units, reward.model_weight, reward.rule_weight)
        if plan.own_executor:
            self.inner = load_attribute(plan.own_executor, "AgentExecutor")()
        else:
            self.inner = OwnReward(list(plan.own_reward_urls))
        self.reader: RolloutReader | None = None
        self.generating: dict[int, Siblings] = {}

    async def execute(
        self, prompt: str, label: Prompt, sampling_params: Any, max_length: int, hf_tokenizer: Any, **rest: Any
    ) -> dict[str, Any]:
        # A prompt's samples are concurrent calls that share one `sampling_params` object, so its id groups them. Each
        # call gets a copy, because an agent modifies it.
        siblings = self.generating.setdefault(id(sampling_params), Siblings())
        siblings.expected += 1
        output = await self.inner.execute(
            prompt=prompt,
            label=label.label,
            sampling_params=copy.deepcopy(sampling_params),
            max_length=max_length,
            hf_tokenizer=hf_tokenizer,
            **rest,
        )
        sample, index = self._sample(label, output, hf_tokenizer), len(siblings.samples)
        siblings.samples.append(sample)
        if len(siblings.samples) == siblings.expected:
            del self.generating[id(sampling_params)]
            start = time.perf_counter()
            scores = await self.client(siblings.samples)
            siblings.scores.set_result((scores, time.perf_counter() - start))
        scores, wait = await siblings.scores
        scored = Scored(sample, scores[index], self._rule_reward(output, sample))

        # Dynamic filtering and OpenRLHF's evaluation metrics see this reward. The trainer subtracts the penalty later.
        reward = self.pipeline.unpenalised(scored)
        filter_score = next(value for value in (output.get("scores"), scored.rule_reward, reward) if value is not None)
        return output | {
            "label": Rollout(output["label"], scored, finite_logs(output.get("extra_logs")), wait),
            "reward": reward,
            "scores": one_number(filter_score),
            "extra_logs": {},  # OpenRLHF crashes on a key that one sample lacks, so the trainer averages them.
        }

    def _sample(self, prompt: Prompt, output: dict[str, Any], tokenizer: Any) -> Sample:
        self.reader = self.reader or RolloutReader(tokenizer)
        return self.reader(prompt, output["observation_tokens"], output["action_ranges"], not output.get("truncated"))

    def _rule_reward(self, output: dict[str, Any], sample: Sample) -> float | None:
        if output.get("reward") is None:
            if self.plan.own_reward_urls:
                cause = repr(self.inner.error) if self.inner.error else "its reply has no `rewards`"
                raise UserError(f"--reward.remote_url failed for {sample}: {cause}")
            return None
        reward = one_number(output["reward"])
        require(
            math.isfinite(reward),
            f"your own reward is {output['reward']!r:.60} for {sample}. It must be one finite number",
        )
        return reward
