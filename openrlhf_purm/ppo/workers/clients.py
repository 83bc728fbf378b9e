"""Clients that detect dead workers. Ray alone would block a call forever if there is no room to restart its worker."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle
from math import ceil
from typing import Any

from ray.core.generated.gcs_pb2 import ActorTableData
from ray.exceptions import RayActorError, RayError, RayTaskError

from openrlhf_purm.chunks import chunks
from openrlhf_purm.data.sample import Sample
from openrlhf_purm.errors import UserError, first_line
from openrlhf_purm.model.score import Score
from openrlhf_purm.reward.labelling import BACKLOG

log = logging.getLogger(__name__)

SILENCE = 6
"""A worker that does not answer a ping within this many seconds counts as dead. A busy worker still answers."""


class Call:
    def __init__(self, worker: Any, samples: Sequence[Any]) -> None:
        self.worker, self.samples = worker, samples
        down = worker._get_local_state() in (ActorTableData.RESTARTING, ActorTableData.DEAD)
        self.answer = None if down else worker.score.remote(samples).future()

    async def result(self) -> list[Any]:
        if not self.answer:
            raise ConnectionError("its process has ended, and Ray has not started another")
        answer = asyncio.wrap_future(self.answer)
        while not (await asyncio.wait([answer], timeout=1))[0]:
            ping = asyncio.wrap_future(self.worker.__ray_ready__.remote().future())
            # Ignore the ping's error: if the worker died, `answer` raises one too.
            ping.add_done_callback(asyncio.Future.exception)
            if not (await asyncio.wait([answer, ping], timeout=SILENCE, return_when=asyncio.FIRST_COMPLETED))[0]:
                raise ConnectionError("it does not answer, so its process or its node is gone")
        return answer.result()


class RewardClient:
    """Sends samples to the reward workers in rotation, skipping any that is dead."""

    def __init__(self, workers: list[Any], patience: float) -> None:
        self.workers, self.patience = workers, patience
        self.calls = secrets.randbelow(len(workers))  # Start at random, so that the engines use different workers.

    async def __call__(self, samples: list[Sample]) -> list[Sequence[Score]]:
        turn, self.calls = self.calls, self.calls + 1
        cause, deadline = "", 0.0
        while not cause or time.monotonic() < deadline:
            for offset in range(len(self.workers)):
                try:
                    return await Call(self.workers[(turn + offset) % len(self.workers)], samples).result()
                except (RayActorError, ConnectionError) as error:
                    if not cause:
                        cause, deadline = first_line(error), time.monotonic() + self.patience
            await asyncio.sleep(0.5)
        raise UserError(
            f"the reward workers died, and none came back within {self.patience:g} s (--reward.restart_seconds). "
            f"The first error was: {cause}"
        )


class JudgeClient:
    """Sends pairs to the judge's workers in rotation, and returns a future without blocking."""

    def __init__(self, workers: list[Any]) -> None:
        self.workers = cycle(workers)
        self.threads = ThreadPoolExecutor(BACKLOG)

    def __call__(self, pairs: list[tuple[Sample, Sample]]) -> Future[list[float | None]]:
        return self.threads.submit(self._wait, Call(next(self.workers), pairs))

    @staticmethod
    def _wait(call: Call) -> list[float | None]:
        try:
            return asyncio.run(call.result())
        except RayTaskError as error:
            raise error.cause from None


class GoldCalls:
    """Starts gold's scoring now, for collection later. The samples of a dead worker get no score."""

    def __init__(self, workers: list[Any], samples: Sequence[Sample], per_prompt: int, fraction: float) -> None:
        """Sends a `fraction` of the prompts, evenly spaced. The first prompts to finish are biased to short
        responses."""
        prompts = list(chunks(samples, per_prompt))
        count = ceil(fraction * len(prompts))
        groups = [prompts[int((number + 0.5) * len(prompts) / count)] for number in range(count)]
        shares = (
            [sample for group in groups[first :: len(workers)] for sample in group] for first in range(len(workers))
        )
        self.calls = [Call(worker, share) for worker, share in zip(workers, shares, strict=True) if share]

    def collect(self) -> dict[Sample, float | None]:
        scores: dict[Sample, float | None] = {}
        for call in self.calls:
            try:
                scores.update(zip(call.samples, asyncio.run(call.result()), strict=True))
            except (RayError, ConnectionError) as error:
                log.error(
                    f"a gold worker failed, so {len(call.samples)} samples have no gold_reward: {first_line(error)}"
                )
        return scores
