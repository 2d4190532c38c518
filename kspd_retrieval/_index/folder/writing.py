"""One writer at a time, whose changes appear all at once or not at all.

New files get new names, and count only once the catalogue's transaction that names them is committed. A kill
leaves at most some files that nothing names, and the next writer deletes those.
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
from .schema import FORMAT_VERSION
from .snapshot import write_snapshot
from .transactions import require_index, transaction

LOCK = "write.lock"
_PATIENCE_SECONDS = 60
# Additions are searched exactly, and removals filtered out, until there are this many and this share.
_CHANGES_AT_LEAST, _CHANGED_SHARE = 2048, 0.05


@contextmanager
def locked(folder: Path, patience: float = _PATIENCE_SECONDS) -> Iterator[None]:
    """The system releases the lock of a process that dies."""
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
        remedy = "Nothing was changed. Free some space on its disk, and check that you may write there."
        raise KSPDError(f"Cannot write the index {folder} ({error}). {remedy}") from error
    finally:
        lock.release()


def _settle_paths(catalogue: FolderCatalogue) -> None:
    """After the index has moved, write down where its images are now."""
    home, folder = catalogue.settings.home, catalogue.folder
    if home == str(folder):
        return

    def settled(stored: bytes) -> bytes:
        path, separator, split = stored.partition(b"\0")
        return os.fsencode(locate(os.fsdecode(path), home, folder)) + separator + split

    for item in list(catalogue.items()):
        path = settled(item.path)
        if path == item.path or next(catalogue.items("path = ?", path), None) is None:
            catalogue.update(item, item._replace(path=path, source=settled(item.source)))
    catalogue.settings.home = str(folder)


def _sweep_copies(catalogue: FolderCatalogue) -> None:
    """Delete the added images that no item names. They are known by name alone, since the index may have moved."""
    if (folder := catalogue.folder / COPIES).is_dir():
        used = {item.file.name for item in catalogue.items("instr(path, ?)", COPIES.encode())}
        for file in folder.iterdir():
            if file.name not in used:
                with suppress(OSError):  # Windows keeps a file that a reader has open.
                    file.unlink()


def sweep(folder: Path, copies: bool = False) -> None:
    """Delete the files that the committed catalogue does not name, with `copies` also among the added images.

    The caller holds the lock.
    """
    with transaction(folder) as catalogue:
        snapshot = catalogue.settings.snapshot or {}
        used = {catalogue.settings.model, snapshot.get("file"), (snapshot.get("mirror") or {}).get("folder")}
        if copies:
            _sweep_copies(catalogue)
    for pattern in ("snapshot-*.faiss", "rows-" + "[0-9a-f]" * 32, "model-" + "[0-9a-f]" * 32, f".*{PARTIAL}"):
        for path in list(folder.glob(pattern)):
            if path.name not in used:
                with suppress(OSError):  # Windows keeps a file that a reader has open; a later writer gets it.
                    # Renamed first, so that a kill leaves no half of a model under a whole one's name.
                    delete(path.rename(folder / f".{path.name}{PARTIAL}"))


@contextmanager
def writing(folder: Path, patience: float | None = None) -> Iterator[FolderCatalogue]:
    require_index(folder)
    with locked(folder) if patience is None else locked(folder, patience):
        spare_copies = True
        try:
            with transaction(folder) as catalogue:
                model = catalogue.settings.model
                if not catalogue.is_current:
                    say(f"This change brings {folder} to format version {FORMAT_VERSION}, which 0.1.0 cannot open.")
                catalogue.upgrade()
                _settle_paths(catalogue)
                yield catalogue
                settings = catalogue.settings
                due = settings.changes > max(_CHANGES_AT_LEAST, _CHANGED_SHARE * settings.count)
                if due and settings.count >= fewest_images(settings.preset, settings.count, settings.dim):
                    write_snapshot(catalogue)
                calibrate_if_due(catalogue, whole_gallery, new_model=settings.model != model)
                catalogue.commit()
                spare_copies = catalogue.deleted
        finally:
            with suppress(KSPDError):
                sweep(folder, spare_copies)
