"""Prints progress and warnings on stderr. In a distributed job, only the main process prints."""

import functools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_LOGGER = logging.getLogger("kspd_retrieval")
_RECORDED: ContextVar[dict[str, None] | None] = ContextVar("warnings", default=None)
ORIGIN = ContextVar("origin", default="Python")  # Who is acting, for the history of an index.
_IS_QUIET = ContextVar("quiet", default=False)
_MOST_RECORDED = 1000
CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def printable(text: str) -> str:
    """Spell out control characters, with which a file's name or a label could drive the terminal."""
    return CONTROL.sub(lambda found: repr(found.group())[1:-1], text)


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_main() and not _IS_QUIET.get():
        tqdm.write(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    if is_main() and not _IS_QUIET.get():
        _LOGGER.warning(printable(message))
        if (recorded := _RECORDED.get()) is not None and len(recorded) < _MOST_RECORDED:
            recorded[printable(message)] = None


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def quietly() -> AbstractContextManager[None]:
    """Print no message in this block, whose work the user did not ask for by name."""
    return setting(_IS_QUIET, True)


@contextmanager
def recording_warnings() -> Iterator[None]:
    """Remember the warnings of this block, for the pages that it writes."""
    with setting(_RECORDED, {}):
        yield


def recorded_warnings() -> list[str]:
    return list(_RECORDED.get() or ())


@functools.lru_cache(10_000)
def warn_once(message: str) -> None:
    """Warn unless the same message was given before, as it would be in every epoch."""
    warn(message)


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate with a progress bar. It appears after one second, and only on a terminal."""
    disable = None if is_main() else True  # With None, tqdm checks for a terminal.
    return tqdm(items, description, total, leave=False, delay=1, disable=disable)


def some(names: Sequence[object], most: int = 5) -> str:
    """Return the first few of many names for a message, such as "a, b and 3 more"."""
    text = ", ".join(map(str, names[:most]))
    if len(names) > most:
        text += f" and {len(names) - most:,} more"
    return text


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
