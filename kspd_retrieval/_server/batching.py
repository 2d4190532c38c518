"""Groups the work of concurrent requests into batches."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """An async function of one item, which processes the items in batches on one thread.

    Nothing waits for a batch to fill. A batch is whatever arrived while the previous one ran.

    Args:
        work: It returns one result for each item. If it raises, every caller in that batch gets
            the error.
        size: It returns the largest size that the next batch may have.
    """

    def __init__(self, work: Callable[[list[T]], Sequence[R]], size: Callable[[], int]) -> None:
        self._work = work
        self._size = size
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
            count = min(self._size(), len(self._waiting))
            batch = [self._waiting.popleft() for _ in range(count)]
            items = [item for item, _ in batch]
            running = asyncio.wrap_future(self.thread.submit(self._work, items))
            await asyncio.wait([running])
            error = running.exception()
            for position, (_, future) in enumerate(batch):
                if future.cancelled():
                    continue
                if error is None:
                    future.set_result(running.result()[position])
                else:
                    future.set_exception(error)
