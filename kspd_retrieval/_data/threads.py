"""Runs a function in background threads, ahead of the code that uses its results.

Threads suit images: they start at once, and Pillow releases the GIL while it decodes and resizes.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from .._distributed import share_of_cores

T = TypeVar("T")
R = TypeVar("R")


def worker_count() -> int:
    """Return this process's share of the machine's cores, up to 16."""
    return min(16, share_of_cores())


def in_background(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in order, with one item in progress in each thread."""
    workers = worker_count()
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
