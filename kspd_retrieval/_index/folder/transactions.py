"""Creating and opening a folder's SQLite file."""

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


def create_catalogue(folder: Path, settings: FolderSettings) -> None:
    with _explained(folder), closing(sqlite3.connect(folder / CATALOGUE, isolation_level=None)) as connection:
        connection.executescript(TABLES_OF_VERSION_1)
        for statement in TABLES_OF_VERSION_2:
            connection.execute(statement)
        FolderCatalogue(connection, folder, settings).commit()


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")):
            remedy = "Nothing was changed. Free some space on its disk, and check that you may write there."
            raise KSPDError(f"Cannot write the index {folder} ({error}). {remedy}") from error
        raise KSPDError(
            f"The index {folder} is damaged ({error}). Restore it from a copy, or build it again."
        ) from error


def require_index(folder: Path) -> None:
    if not (folder / CATALOGUE).is_file():
        raise KSPDError(f"{folder} is not an index: it has no {CATALOGUE}. Make one with `kspd index build`.")


@contextmanager
def transaction(folder: Path) -> Iterator[FolderCatalogue]:
    """Whatever is not committed within the block is undone. A connection for each suits threads and forks."""
    require_index(folder)
    uri = sqlite_uri(folder / CATALOGUE)
    with _explained(folder), closing(sqlite3.connect(uri, 60, uri=True, isolation_level=None)) as connection:
        connection.execute("BEGIN")
        try:
            stored = {key: json.loads(value) for key, value in connection.execute("SELECT * FROM settings")}
            require_format(f"The index {folder}", stored.get("format_version"), FORMAT_VERSION)
            if stored["format_version"] == 1:
                stored |= SETTINGS_OF_VERSION_2
            settings = FolderSettings(**{field.name: stored[field.name] for field in fields(FolderSettings)})
        except (KeyError, ValueError) as error:
            raise sqlite3.DatabaseError(f"its settings cannot be read: {error}") from error
        yield FolderCatalogue(connection, folder, settings)
