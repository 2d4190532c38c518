"""Working ahead in the processes of torch's DataLoader, which leave the GIL to the thread that drives a GPU."""

import atexit
import functools
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")
R = TypeVar("R")
RESULTS_AHEAD = 2  # For each worker.
_CONTEXT = multiprocessing.get_context("spawn")


class _Calls(Dataset):
    """A dataset whose "indices" are the arguments of a function."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


def _unchanged(result: R) -> R:
    return result


@contextmanager
def _hiding_main() -> Iterator[None]:
    """A spawned process runs its parent's script again, unless it finds none. Ours need nothing from that script."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@functools.cache
def _exiting() -> Any:
    """A flag, shared with the workers, that is set as this process exits."""
    flag = _CONTEXT.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)
    return flag


def _outlast_sigterm(exiting: Any, worker: int) -> None:
    """A scheduler signals every process of a job, and the main one needs its workers to reach a checkpoint."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if exiting.value else None)


class Workers(Generic[T, R]):
    """Processes that apply a picklable `function`. They start at the first `map`, and end with this object."""

    def __init__(self, function: Callable[[T], R], count: int, pin_memory: bool) -> None:
        self._arguments: list[T] = []
        with warnings.catch_warnings(action="ignore"):  # torch has its own idea of how many are too many.
            self._loader = DataLoader(
                _Calls(function),
                batch_size=None,
                sampler=self._arguments,
                num_workers=count,
                collate_fn=_unchanged,
                pin_memory=pin_memory,
                worker_init_fn=functools.partial(_outlast_sigterm, _exiting()),
                multiprocessing_context=_CONTEXT,
                generator=torch.Generator(),  # Or it would draw from the caller's random numbers.
                prefetch_factor=RESULTS_AHEAD,
                persistent_workers=True,
            )

    def map(self, arguments: Sequence[T]) -> Iterator[R]:
        """In order. Each call ends the one before it."""
        self._arguments[:] = arguments
        with _hiding_main(), warnings.catch_warnings(action="ignore"):
            return iter(self._loader)
