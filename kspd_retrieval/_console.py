"""Progress and warnings: on stderr, and from the main process only."""

import functools
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_LOGGER = logging.getLogger("kspd_retrieval")


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_main():
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    if is_main():
        _LOGGER.warning(message)


@functools.lru_cache(10_000)
def warn_once(message: str) -> None:
    """For what comes up again in every epoch."""
    warn(message)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """A bar for work that takes over a second, drawn only on a terminal."""
    return tqdm(items, description, total, leave=False, delay=1, disable=None if is_main() else True)


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few of many names, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
