"""Gathers concurrent requests into batches for one model."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from openrlhf_purm.chunks import by_halves


class Batcher[In, Out]:
    """Batches the requests that arrived while the previous batch ran. A request never waits for a batch to fill.

    Waiting requests whose first items have the same `key` are batched together, whatever their order of arrival.
    """

    def __init__(
        self,
        function: Callable[[list[In]], Sequence[Out]],
        max_size: int = 512,
        key: Callable[[In], Hashable] | None = None,
    ) -> None:
        self.function, self.max_size, self.key = function, max_size, key
        self.waiting: dict[Hashable, list[tuple[list[In], asyncio.Future[list[Out]]]]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, items: Sequence[In]) -> list[Out]:
        future: asyncio.Future[list[Out]] = asyncio.get_running_loop().create_future()
        self.waiting.setdefault(self.key(items[0]) if self.key and items else future, []).append((list(items), future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self.waiting:
            batch, size = [], 0
            while self.waiting and size < self.max_size:
                key, alike = next(iter(self.waiting.items()))
                batch.append(alike.pop(0))
                size += len(batch[-1][0])
                if not alike:
                    del self.waiting[key]
            if alike:  # Move this key's remaining requests to the back, so that no key starves another.
                self.waiting[key] = self.waiting.pop(key)
            await self._answer(batch)

    async def _answer(self, batch: list[tuple[list[In], asyncio.Future[list[Out]]]]) -> None:
        """Runs one batch. An error goes only to the request that caused it, and cancelled requests are skipped."""

        def call(requests: Sequence[tuple[list[In], Any]]) -> list[list[Out]]:
            results = iter(self.function([item for items, _ in requests for item in items]))
            return [[next(results) for _ in items] for items, _ in requests]

        if not (batch := [request for request in batch if not request[1].done()]):
            return
        outcomes: list[Any] = await asyncio.get_running_loop().run_in_executor(
            self._thread, list, by_halves(call, batch)
        )
        for part, outcome in outcomes:
            for number, (_, future) in enumerate(batch[part]):
                if future.done():
                    continue
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome[number])
