"""Gathers concurrent requests into batches for one model."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


class Batcher(Generic[In, Out]):
    """Each batch is whatever arrived while the last one ran, so a lone request never waits for company.

    Requests whose first items have the same `key` go into the same batch, however far apart they came.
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
            if alike:  # The rest go to the back, so that no key starves another.
                self.waiting[key] = self.waiting.pop(key)
            await self._answer(batch)

    async def _answer(self, batch: list[tuple[list[In], asyncio.Future[list[Out]]]]) -> None:
        """After a failure each half is tried alone, so that an error reaches only the request that caused it."""
        items = [item for request, _ in batch for item in request]
        try:
            results = iter(await asyncio.get_running_loop().run_in_executor(self._thread, self.function, items))
        except Exception as error:
            if len(batch) == 1 and not batch[0][1].done():
                batch[0][1].set_exception(error)
        else:
            for request, future in batch:
                answer = [next(results) for _ in request]
                if not future.done():
                    future.set_result(answer)
            return
        if len(batch) > 1:
            await self._answer(batch[: len(batch) // 2])
            await self._answer(batch[len(batch) // 2 :])
