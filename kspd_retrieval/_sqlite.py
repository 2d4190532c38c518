"""Opens the SQLite file of an index, even where nothing can be written, and explains its errors."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from urllib.parse import quote

from ._errors import KSPDError
from ._files import stamp_of

_SECONDS_TO_WAIT = 60
_CANNOT_WRITE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN")
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_IOERR_SHORT_READ")


def uri_of(file: PurePath) -> str:
    """Return a file's URI. `Path.as_uri` would make a host of a Windows share's server, which SQLite refuses."""
    path = file.as_posix()
    return "file://" + quote(path if path.startswith("/") else f"/{path}", "/:", errors="surrogateescape")


def _begin(file: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{uri_of(file)}?{options}", _SECONDS_TO_WAIT, isolation_level=None, uri=True)
    try:
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("BEGIN")
        connection.execute("PRAGMA schema_version")  # A transaction begins with its first read.
    except BaseException:
        connection.close()
        raise
    return connection


def _log_of(file: Path) -> Path:
    return file.with_name(f"{file.name}-wal")


def _log_size(file: Path) -> int:
    return int((stamp_of(_log_of(file)) or "0").partition(":")[0])


def signature_of(file: Path) -> object:
    """Return a value that changes when anyone writes to the database."""
    return stamp_of(file), _log_size(file) and stamp_of(_log_of(file))


def begin_writing(file: Path) -> sqlite3.Connection:
    return _begin(file, "mode=rw")


def begin_reading(file: Path) -> tuple[sqlite3.Connection, object]:
    """Return a connection in a transaction, and the database's `signature_of` if no lock guards it.

    SQLite's readers keep their locks in a file, which a full disk or a read-only mount does not allow. What is read
    without them counts only if the signature is still the same afterwards.
    """
    try:
        return _begin(file, "mode=rw"), None
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith(_CANNOT_WRITE):
            raise
    signature = signature_of(file)
    return _begin(file, "mode=ro&readonly_shm=1" if _log_size(file) else "immutable=1"), signature


class CannotWriteError(KSPDError):
    def __init__(self, folder: Path, cause: Exception) -> None:
        super().__init__(
            f"Cannot write the index {folder} ({cause}). Nothing was changed. "
            "Free some space on its disk, and check that you may write there."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return KSPDError, (str(self),)  # The main process sends its errors to the others.


@contextmanager
def explained(folder: Path, writing: bool = False) -> Iterator[None]:
    """Turn SQLite's errors about the index in `folder` into a KSPDError with the right remedy."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "SQLITE_CORRUPT")  # Those that we raise ourselves have none.
        if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
            message = f"The index {folder} is busy: another program has locked its database. Try again later."
        elif name.startswith(_DAMAGED):
            message = f"The index {folder} is damaged ({error}). Restore it from a copy."
        elif writing:
            raise CannotWriteError(folder, error) from error
        else:
            message = f"Cannot open the index {folder} ({error}). Check its disk, and that you may read its files."
        raise KSPDError(message) from error
