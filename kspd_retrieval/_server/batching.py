"""Doing together the work of requests that arrive together."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """Runs `work` on one thread. Nothing waits for a batch to fill: a batch is what arrived during the last one.

    Args:
        work: Gives a result for each item. If it raises, every item of that batch gets the error.
        size: Gives the most items for the next batch.
    """

    def __init__(self, work: Callable[[list[T]], Sequence[R]], size: Callable[[], int]) -> None:
        self._work, self._size = work, size
        self._waiting: deque[tuple[T, asyncio.Future[R]]] = deque()
        self._draining: asyncio.Task[None] | None = None
        self.thread = ThreadPoolExecutor(1)

    async def __call__(self, item: T) -> R:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft() for _ in range(min(self._size(), len(self._waiting)))]
            running = asyncio.wrap_future(self.thread.submit(self._work, [item for item, _ in batch]))
            await asyncio.wait([running])
            error = running.exception()
            for position, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if error is None:
                    future.set_result(running.result()[position])
                else:
                    future.set_exception(error)
