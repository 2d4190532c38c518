"""Runs a function in the worker processes of torch's DataLoader.

Unlike threads, processes do not compete for the GIL with the thread that drives a GPU.
"""

import atexit
import functools
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")
R = TypeVar("R")
RESULTS_AHEAD = 2  # How many results each worker prepares before they are asked for.


class _Calls(Dataset):
    """A dataset whose "indices" are the arguments of a function."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


def _unchanged(result: R) -> R:
    return result


def reruns_a_script() -> bool:
    """Whether starting a worker would import the user's script again, which is safe only under a main guard."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method != "fork" and "kspd_retrieval._cli" not in sys.modules


@functools.cache
def _exit_flag() -> Any:
    """Return a flag in shared memory, which is set when this process exits."""
    flag = multiprocessing.RawValue("b", 0)
    atexit.register(setattr, flag, "value", 1)
    return flag


def _outlast_sigterm(exit_flag: Any, worker_id: int) -> None:
    """Make a worker ignore SIGTERM until the main process exits.

    A scheduler signals every process of a job, but the main process needs its workers until it
    has reached a checkpoint.
    """

    def on_sigterm(*_: object) -> None:
        if exit_flag.value:
            os._exit(0)

    signal.signal(signal.SIGTERM, on_sigterm)
    if "cv2" in sys.modules:  # Its threads do not survive a fork.
        sys.modules["cv2"].setNumThreads(0)


class Workers(Generic[T, R]):
    """Processes that apply a picklable `function`.

    They start at the first call of `map`, and end when this object is deleted.
    """

    def __init__(self, function: Callable[[T], R], count: int, pin_memory: bool) -> None:
        self._arguments: list[T] = []
        # torch warns if there are more workers than it would choose.
        with warnings.catch_warnings(action="ignore"):
            self._loader = DataLoader(
                _Calls(function),
                batch_size=None,
                sampler=self._arguments,
                num_workers=count,
                collate_fn=_unchanged,
                pin_memory=pin_memory,
                worker_init_fn=functools.partial(_outlast_sigterm, _exit_flag()),
                # Without a generator of its own, the loader would draw from the global one.
                generator=torch.Generator(),
                prefetch_factor=RESULTS_AHEAD,
                persistent_workers=True,
            )

    def map(self, arguments: Sequence[T]) -> Iterator[R]:
        """Return the results in order. A new call abandons the previous call's iterator."""
        self._arguments[:] = arguments
        with warnings.catch_warnings(action="ignore"):
            return iter(self._loader)
