"""Lets one writer at a time change an index, so that its changes appear all at once or not at all.

A writer never overwrites a file. It gives each new file a new name, and the file becomes part of
the index only when the transaction that refers to it is committed. So a killed writer leaves at
most some unused files, and the next writer deletes those.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..._console import say
from ..._data import COPIES
from ..._errors import KSPDError
from ..._files import PARTIAL, delete
from ..calibrating import calibrate_if_due
from .catalogue import FolderCatalogue, locate
from .gallery import whole_gallery
from .presets import fewest_images
from .schema import FORMAT_VERSION, FolderSettings
from .snapshot import write_snapshot
from .transactions import require_index, transaction, write_error

LOCK = "write.lock"
_PATIENCE_SECONDS = 60

# A new snapshot is written when the additions and removals since the last one pass both this number
# and this share of the index. Until then, a search corrects the old snapshot's results for them.
_CHANGES_AT_LEAST = 2048
_CHANGED_SHARE = 0.05

# The patterns for what writers create: snapshots, mirrors, models, and unfinished files.
_HASH = "[0-9a-f]" * 32
_SWEPT_PATTERNS = ("snapshot-*.faiss", f"rows-{_HASH}", f"model-{_HASH}", f".*{PARTIAL}")


@contextmanager
def locked(folder: Path, patience: float = _PATIENCE_SECONDS) -> Iterator[None]:
    """Hold the index's write lock, after waiting up to `patience` seconds for it.

    If the process dies, the operating system releases the lock.
    """
    lock = FileLock(folder / LOCK)
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if patience:
                say(f"Waiting for another writer of {folder}.")
            lock.acquire(timeout=patience)
        yield
    except Timeout:
        raise KSPDError(f"The index {folder} is busy: another process is changing it. Try again later.") from None
    except OSError as error:
        raise write_error(folder, error) from error
    finally:
        lock.release()


def _update_paths_after_move(catalogue: FolderCatalogue) -> None:
    """If the index has moved, store the new paths of the images that moved with it."""
    home = catalogue.settings.home
    folder = catalogue.folder
    if home == str(folder):
        return

    def relocated(stored: bytes) -> bytes:
        path, separator, split = stored.partition(b"\0")  # An item's source may end with a split.
        return os.fsencode(locate(os.fsdecode(path), home, folder)) + separator + split

    for item in list(catalogue.items()):
        path = relocated(item.path)
        # Paths are unique, so an item stays as it is if another item already has its new path.
        is_taken = path != item.path and next(catalogue.find("path", path), None) is not None
        if not is_taken:
            catalogue.update(item, item._replace(path=path, source=relocated(item.source)))
    catalogue.settings.home = str(folder)


def _sweep_copies(catalogue: FolderCatalogue) -> None:
    """Delete the index's own copies of images that no item refers to."""
    folder = catalogue.folder / COPIES
    if not folder.is_dir():
        return
    # Only the file names are compared, since the stored paths may be from before the index moved.
    used = {item.file.name for item in catalogue.items("instr(path, ?)", COPIES.encode())}
    for file in folder.iterdir():
        if file.name not in used:
            with suppress(OSError):  # Windows cannot delete a file that a reader has open.
                file.unlink()


def _names_in_use(settings: FolderSettings) -> set[str]:
    names = {settings.model}
    if settings.snapshot:
        names.add(settings.snapshot["file"])
        if mirror := settings.snapshot.get("mirror"):
            names.add(mirror["folder"])
    return names


def sweep(folder: Path, copies: bool = False) -> None:
    """Delete the files that the committed catalogue does not refer to. The caller has the lock.

    With `copies`, the index's own copies of images are checked too, which scans every item.
    """
    with transaction(folder) as catalogue:
        used = _names_in_use(catalogue.settings)
        if copies:
            _sweep_copies(catalogue)
    for pattern in _SWEPT_PATTERNS:
        for path in list(folder.glob(pattern)):
            if path.name in used:
                continue
            # Windows cannot delete a file that a reader has open. A later writer tries again.
            with suppress(OSError):
                # It is renamed first, so that a kill cannot leave half a model under a valid name.
                delete(path.rename(folder / f".{path.name}{PARTIAL}"))


def _snapshot_is_due(settings: FolderSettings) -> bool:
    if settings.changes <= max(_CHANGES_AT_LEAST, _CHANGED_SHARE * settings.count):
        return False
    return settings.count >= fewest_images(settings.preset, settings.count, settings.dim)


@contextmanager
def writing(folder: Path, patience: float | None = None) -> Iterator[FolderCatalogue]:
    """Lock the index and open its catalogue. The changes are committed if the block succeeds.

    Before the commit, it writes a new snapshot and calibrates the index, if either is due.
    """
    require_index(folder)
    lock = locked(folder) if patience is None else locked(folder, patience)
    with lock:
        may_have_unused_copies = True  # A change that fails may have written some.
        try:
            with transaction(folder) as catalogue:
                model_before = catalogue.settings.model
                if not catalogue.has_latest_format:
                    say(
                        f"This change upgrades {folder} to format version {FORMAT_VERSION}, "
                        "which release 0.1.0 cannot open."
                    )
                catalogue.upgrade()
                _update_paths_after_move(catalogue)

                yield catalogue

                if _snapshot_is_due(catalogue.settings):
                    write_snapshot(catalogue)
                new_model = catalogue.settings.model != model_before
                calibrate_if_due(catalogue, whole_gallery, new_model)
                catalogue.commit()
                may_have_unused_copies = catalogue.has_deleted
        finally:
            with suppress(KSPDError):
                sweep(folder, copies=may_have_unused_copies)
