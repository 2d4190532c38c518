"""Decoding ahead of the model.

The workers are threads. Pillow releases the GIL while it decodes and resizes, and threads need no fork, no
pickling and no `if __name__ == "__main__"` in the user's script.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def worker_count() -> int:
    """This process's share of the machine's cores, up to 16."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(16, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def in_background(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, in order, with one item in progress for each worker."""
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
