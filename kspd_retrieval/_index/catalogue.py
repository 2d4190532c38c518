"""An index's truth: its settings, items and vectors, in one SQLite file."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._errors import KSPDError, require_format
from .._files import sqlite_uri
from .._models import CATALOGUE

FORMAT_VERSION = 1
_VALUES_IN_A_CHUNK = 2**22
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE items (
    row INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, path BLOB NOT NULL UNIQUE,
    label TEXT, meta TEXT, stamp TEXT, digest TEXT, source BLOB NOT NULL
);
CREATE INDEX by_label ON items (label);
CREATE INDEX by_digest ON items (digest) WHERE digest IS NOT NULL;
CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL);
"""


@dataclass
class Settings:
    """The catalogue's table `settings`.

    Attributes:
        model: The name of the model's folder, which ends in its fingerprint.
        preset: As the user gave it; `auto` is chosen again for each snapshot.
        home: Where the index was when its paths were written.
        last_row: The newest row. No row's number is used twice, so a removed one stays dead in a snapshot.
        changes: Rows added or removed since the snapshot.
        snapshot: The fields of its `SnapshotInfo`.
    """

    model: str
    dim: int
    preset: str
    home: str
    count: int = 0
    last_row: int = 0
    changes: int = 0
    snapshot: dict[str, Any] | None = None
    format_version: int = FORMAT_VERSION


class Item(NamedTuple):
    """`stamp` and `digest` tell whether the file has changed; `source` is the DATA that last listed it."""

    row: int
    id: str
    path: bytes
    label: str | None
    meta: str | None
    stamp: str | None
    digest: str | None
    source: bytes

    @property
    def file(self) -> Path:
        return Path(os.fsdecode(self.path))


class Catalogue:
    """One transaction. A reader sees the index as it was when the transaction began."""

    def __init__(self, connection: sqlite3.Connection, folder: Path, settings: Settings) -> None:
        self._sql, self.folder, self.settings = connection, folder, settings

    def items(self, condition: str = "1", *values: object) -> Iterator[Item]:
        return map(Item._make, self._sql.execute(f"SELECT * FROM items WHERE {condition}", values))

    def under(self, folder: Path) -> Iterator[Item]:
        prefix = os.fsencode(folder / "_")[:-1]
        return self.items("path >= ? AND path < ?", prefix, prefix[:-1] + bytes([prefix[-1] + 1]))

    def _of_rows(self, columns: str, table: str, rows: np.ndarray) -> list[Any]:
        query = f"SELECT row, {columns} FROM json_each(?) AS wanted CROSS JOIN {table} ON row = wanted.value"
        return self._sql.execute(query, [json.dumps(np.unique(rows).tolist())]).fetchall()

    def entries(self, rows: np.ndarray) -> dict[int, tuple[int, str, bytes, str | None, str | None]]:
        """(row, id, path, label, meta) of those of the rows that are alive."""
        return {entry[0]: entry for entry in self._of_rows("items.id, items.path, label, meta", "items", rows)}

    def _as_arrays(self, found: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        values = np.frombuffer(b"".join([vector for _, vector in found]), "<f4")
        if len(values) != len(found) * self.settings.dim:
            raise sqlite3.DatabaseError("a vector has the wrong size")
        return np.array([row for row, _ in found], np.int64), values.reshape(len(found), self.settings.dim)

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows that are alive, ascending and each once, and their vectors."""
        return self._as_arrays(self._of_rows("vector", "vectors", rows))

    def all_vectors(
        self, after: int = 0, labels: Collection[str] | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows and their vectors, a few megabytes at a time."""
        if labels is None:
            cursor = self._sql.execute("SELECT row, vector FROM vectors WHERE row > ? ORDER BY row", [after])
        else:
            query = (
                "SELECT row, vector FROM items JOIN vectors USING (row) WHERE label IN (SELECT value FROM json_each(?))"
            )
            cursor = self._sql.execute(query, [json.dumps(list(labels))])
        while found := cursor.fetchmany(max(1, _VALUES_IN_A_CHUNK // self.settings.dim)):
            yield self._as_arrays(found)

    def rows(self) -> np.ndarray:
        return np.fromiter((row for (row,) in self._sql.execute("SELECT row FROM items ORDER BY row")), np.int64)

    def labels(self) -> list[str]:
        return [label for (label,) in self._sql.execute("SELECT DISTINCT label FROM items WHERE label IS NOT NULL")]

    def count_labels(self) -> tuple[int, int]:
        """How many labels there are, and how many items have none."""
        return self._sql.execute("SELECT COUNT(DISTINCT label), COUNT(*) - COUNT(label) FROM items").fetchone()

    def insert(self, item: Item, vector: np.ndarray) -> None:
        """Under a new row, whatever `item.row` is."""
        self.settings.last_row += 1
        self._sql.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (self.settings.last_row, *item[1:]))
        self.set_vector(self.settings.last_row, vector)
        self.settings.count += 1
        self.settings.changes += 1

    def update(self, items: Iterable[Item]) -> None:
        query = (
            "UPDATE items SET id = ?, path = ?, label = ?, meta = ?, stamp = ?, digest = ?, source = ? WHERE row = ?"
        )
        self._sql.executemany(query, ((*item[1:], item.row) for item in items))

    def set_vector(self, row: int, vector: np.ndarray) -> None:
        self._sql.execute("REPLACE INTO vectors VALUES (?, ?)", (row, vector.astype("<f4", copy=False).tobytes()))

    def delete(self, rows: Collection[int]) -> None:
        for table in ("items", "vectors"):
            deleted = self._sql.executemany(f"DELETE FROM {table} WHERE row = ?", [(row,) for row in rows]).rowcount
        self.settings.count -= deleted
        self.settings.changes += deleted

    def commit(self) -> None:
        """Make the changes so far visible and lasting, and begin the next transaction."""
        values = [(key, json.dumps(value)) for key, value in asdict(self.settings).items()]
        self._sql.executemany("REPLACE INTO settings VALUES (?, ?)", values)
        self._sql.execute("COMMIT")
        self._sql.execute("BEGIN")


def create_catalogue(folder: Path, settings: Settings) -> None:
    with _explained(folder), closing(sqlite3.connect(folder / CATALOGUE, isolation_level=None)) as connection:
        connection.executescript(_SCHEMA)
        Catalogue(connection, folder, settings).commit()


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
def transaction(folder: Path) -> Iterator[Catalogue]:
    """Whatever is not committed within the block is undone. A connection for each suits threads and forks."""
    require_index(folder)
    uri = sqlite_uri(folder / CATALOGUE)
    with _explained(folder), closing(sqlite3.connect(uri, 60, uri=True, isolation_level=None)) as connection:
        connection.execute("BEGIN")
        try:
            stored = {key: json.loads(value) for key, value in connection.execute("SELECT * FROM settings")}
            require_format(f"The index {folder}", stored.get("format_version"), FORMAT_VERSION)
            settings = Settings(**{field.name: stored[field.name] for field in fields(Settings)})
        except (KeyError, ValueError) as error:
            raise sqlite3.DatabaseError(f"its settings cannot be read: {error}") from error
        yield Catalogue(connection, folder, settings)


def locate(path: str, home: str, folder: Path) -> str:
    """Where an image is now: if the index has moved from `home`, and the image with it, at its new place."""
    if Path(path).drive != Path(home).drive:
        return path
    moved = os.path.normpath(folder / os.path.relpath(path, home))
    return moved if Path(moved).exists() else path
