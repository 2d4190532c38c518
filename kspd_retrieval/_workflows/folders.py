"""Locking an output folder, so that only one command at a time writes to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .._distributed import Processes
from .._errors import KSPDError
from .._files import PARTIAL, delete, require_unused, require_writable

_LOCK = ".lock"


def _is_leftover(path: Path) -> bool:
    return path.name == _LOCK or path.suffix == PARTIAL


def require_unclaimed(folder: Path) -> None:
    """Like `require_unused`, but accept a folder that contains only a lock and partial files.

    A job leaves such a folder behind if it is killed before it has finished its first file.
    """
    if folder.is_dir() and all(_is_leftover(path) for path in folder.iterdir()):
        require_writable(folder)
    else:
        require_unused(folder)


@contextmanager
def claimed(folder: Path, processes: Processes) -> Iterator[None]:
    """Create and lock the folder, and delete the partial files that a killed job left in it.

    If this process dies, the operating system releases the lock.
    """
    lock = FileLock(folder / _LOCK)

    def claim() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise KSPDError(
                f"Another job is writing to {folder}. Wait for it to end, or use another --out.",
            ) from None
        for partial in [*folder.glob(f".*{PARTIAL}"), *folder.glob("checkpoints/.*")]:
            delete(partial)

    try:
        processes.from_main(claim)
        yield
    finally:
        lock.release()
