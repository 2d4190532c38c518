"""One job at a time in an output folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from .._distributed import Processes
from .._errors import KSPDError
from .._files import PARTIAL, delete, require_unused, require_writable

_LOCK = ".lock"


def require_unclaimed(folder: Path) -> None:
    """Like `require_unused`, but it passes over what a job leaves that is killed before its first file is whole."""
    if folder.is_dir() and all(path.name == _LOCK or path.suffix == PARTIAL for path in folder.iterdir()):
        require_writable(folder)
    else:
        require_unused(folder)


@contextmanager
def claimed(folder: Path, processes: Processes) -> Iterator[None]:
    """Make the folder, and keep other jobs out of it. The system releases the lock of a process that dies."""
    lock = FileLock(folder / _LOCK)

    def claim() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise KSPDError(f"Another job is writing to {folder}. Wait for it to end, or use another --out.") from None
        for partial in [*folder.glob(f".*{PARTIAL}"), *folder.glob("checkpoints/.*")]:
            delete(partial)

    try:
        processes.from_main(claim)
        yield
    finally:
        lock.release()
