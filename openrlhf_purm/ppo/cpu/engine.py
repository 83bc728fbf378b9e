"""Stands in for vLLM where there is no CUDA: the parts of its interface that OpenRLHF's rollout actor calls."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import astuple, replace
from types import SimpleNamespace
from typing import Any

import torch

from openrlhf_purm.data.rendering import Tokens
from openrlhf_purm.ppo.cpu.sampling import Completion, Sampler, SamplingParams
from openrlhf_purm.reward.batcher import Batcher

__all__ = ["AsyncEngineArgs", "AsyncLLMEngine", "SamplingParams", "TokensPrompt"]
__version__ = "0.29.0"
"""The vLLM release whose interface this follows."""

AsyncEngineArgs = SimpleNamespace
TokensPrompt = dict

BATCH_SIZE = 64
ARRIVAL_GAP = 0.02
"""A step's prompts arrive one by one. Generation starts once none has arrived for this many seconds."""

Request = tuple[Tokens, SamplingParams]


class AsyncLLMEngine:
    def __init__(self, args: SimpleNamespace) -> None:
        self.sampler = Sampler(args.model, args.seed, args.trust_remote_code)
        self.batcher = Batcher(self._complete, max_size=BATCH_SIZE)
        self.output_processor = self
        self.unfinished = 0
        self.running = asyncio.Event()
        self.running.set()

    @classmethod
    def from_engine_args(cls, args: SimpleNamespace) -> "AsyncLLMEngine":
        return cls(args)

    async def generate(self, prompt: dict[str, Tokens], params: SamplingParams, request_id: str) -> AsyncIterator[Any]:
        self.unfinished += 1
        seen = 0
        while seen < self.unfinished:
            seen = self.unfinished
            await asyncio.sleep(ARRIVAL_GAP)
        await self.running.wait()
        try:
            outputs = await self.batcher([(prompt["prompt_token_ids"], params)])
        finally:
            self.unfinished -= 1
        yield SimpleNamespace(outputs=outputs)

    def _complete(self, requests: list[Request]) -> list[Completion]:
        alike = defaultdict(list)
        for index, (_, params) in sorted(enumerate(requests), key=lambda item: item[1][0]):
            alike[astuple(replace(params, max_tokens=None))].append(index)
        completions: dict[int, Completion] = {}
        for indices in alike.values():
            prompts = [requests[index][0] for index in indices]
            limits = [requests[index][1].max_tokens or 1 for index in indices]
            batch = self.sampler(prompts, limits, requests[indices[0]][1])
            completions.update(zip(indices, batch, strict=True))
        return [completions[index] for index in range(len(requests))]

    def get_num_unfinished_requests(self) -> int:
        return self.unfinished

    async def collective_rpc(self, method: str, args: tuple[Any, ...]) -> None:
        getattr(self, method)(*args)

    def init_process_group(self, address: str, port: int, rank: int, world_size: int, *_: Any) -> None:
        from openrlhf.utils.distributed_util import stateless_init_process_group

        self.weight_group = stateless_init_process_group(address, port, rank, world_size, "cpu")

    def update_weight(self, name: str, dtype: torch.dtype, shape: torch.Size, *_: Any) -> None:
        weight = torch.empty(shape, dtype=dtype)
        self.weight_group.broadcast(weight, src=0)
        self.sampler.model.get_parameter(name).data.copy_(weight)

    async def pause_generation(self, mode: str) -> None:
        self.running.clear()
        await self.batcher([])  # Wait for the batches that are already queued.

    async def resume_generation(self) -> None:
        self.running.set()

    async def is_sleeping(self) -> bool:
        return False

    async def _free_gpu_memory(self, **_: Any) -> None:
        """Does nothing: this engine has no GPU memory and no prefix cache."""

    sleep = wake_up = reset_prefix_cache = _free_gpu_memory
