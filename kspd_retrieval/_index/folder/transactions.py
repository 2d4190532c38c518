"""Creates the catalogue's SQLite file, and opens transactions on it."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path

from ..._errors import KSPDError, require_format
from ..._files import sqlite_uri
from ..._models import CATALOGUE
from .catalogue import FolderCatalogue
from .schema import FORMAT_VERSION, SETTINGS_OF_VERSION_2, TABLES_OF_VERSION_1, TABLES_OF_VERSION_2, FolderSettings

_WRITE_ERRORS = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")


def create_catalogue(folder: Path, settings: FolderSettings) -> None:
    file = folder / CATALOGUE
    with _with_clear_errors(folder), closing(sqlite3.connect(file, isolation_level=None)) as connection:
        connection.executescript(TABLES_OF_VERSION_1)
        for statement in TABLES_OF_VERSION_2:
            connection.execute(statement)
        FolderCatalogue(connection, folder, settings).commit()


def write_error(folder: Path, cause: Exception) -> KSPDError:
    return KSPDError(
        f"Cannot write the index {folder} ({cause}). Nothing was changed. "
        "Free some space on its disk, and check that you may write there."
    )


@contextmanager
def _with_clear_errors(folder: Path) -> Iterator[None]:
    """Turn SQLite's errors into a `KSPDError` with a remedy."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(_WRITE_ERRORS):
            raise write_error(folder, error) from error
        raise KSPDError(
            f"The index {folder} is damaged ({error}). Restore it from a copy, or build it again."
        ) from error


def require_index(folder: Path) -> None:
    if not (folder / CATALOGUE).is_file():
        raise KSPDError(f"{folder} is not an index: it has no {CATALOGUE}. Make one with `kspd index build`.")


def _read_settings(connection: sqlite3.Connection, folder: Path) -> FolderSettings:
    try:
        pairs = connection.execute("SELECT * FROM settings")
        stored = {key: json.loads(value) for key, value in pairs}
        require_format(f"The index {folder}", stored.get("format_version"), FORMAT_VERSION)
        if stored["format_version"] == 1:
            stored |= SETTINGS_OF_VERSION_2
        names = [field.name for field in fields(FolderSettings)]
        return FolderSettings(**{name: stored[name] for name in names})
    except (KeyError, ValueError) as error:
        raise sqlite3.DatabaseError(f"its settings cannot be read: {error}") from error


@contextmanager
def transaction(folder: Path) -> Iterator[FolderCatalogue]:
    """Open the catalogue in a transaction. Changes that the block does not commit are undone.

    Each transaction has its own connection, so none is shared between threads or across a fork.
    """
    require_index(folder)
    uri = sqlite_uri(folder / CATALOGUE)
    with (
        _with_clear_errors(folder),
        closing(sqlite3.connect(uri, timeout=60, uri=True, isolation_level=None)) as connection,
    ):
        connection.execute("BEGIN")
        yield FolderCatalogue(connection, folder, _read_settings(connection, folder))
