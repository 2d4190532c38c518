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
from .._files import sqlite_uri, stamp_of
from .._models import CATALOGUE
from .class_sums import ClassTable

FORMAT_VERSION = 2
IS_AMONG = "IN (SELECT value FROM json_each(?))"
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
_TABLES_OF_VERSION_2 = (
    "CREATE TABLE classes (label TEXT PRIMARY KEY, count INTEGER NOT NULL, total BLOB NOT NULL)",
    # The snapshot's rows that have been changed or removed since.
    "CREATE TABLE touched (row INTEGER PRIMARY KEY)",
    # Rows that the snapshot leaves out, since it holds the same vector under the row `first`.
    "CREATE TABLE twins (row INTEGER PRIMARY KEY, first INTEGER NOT NULL)",
    "CREATE TABLE damping (directions BLOB NOT NULL)",
)
_SETTINGS_OF_VERSION_2 = {"revision": 0, "calibration": None, "uncalibrated": 0}

Entry = Sequence[Any]
"""An item's id, path, label and columns."""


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
        revision: The number of commits.
        calibration: The fields of its `Calibration`.
        uncalibrated: Rows added, removed or given another label since the calibration.
    """

    model: str
    dim: int
    preset: str
    home: str
    count: int = 0
    last_row: int = 0
    changes: int = 0
    snapshot: dict[str, Any] | None = None
    revision: int = 0
    calibration: dict[str, Any] | None = None
    uncalibrated: int = 0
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
        self.classes = ClassTable(connection, settings.dim)
        self.deleted = False

    @property
    def is_current(self) -> bool:
        """False for version 1, which lacks some tables until a writer upgrades it."""
        return self.settings.format_version == FORMAT_VERSION

    @property
    def revision(self) -> object:
        """Differs between two transactions that see different contents."""
        return self.settings.revision if self.is_current else stamp_of(self.folder / CATALOGUE)

    def upgrade(self) -> None:
        """Every writer begins with this."""
        if self.is_current:
            return
        for statement in _TABLES_OF_VERSION_2:
            self._sql.execute(statement)
        self.settings.format_version = FORMAT_VERSION
        self.count_classes()

    def items(self, condition: str = "1", *values: object) -> Iterator[Item]:
        return map(Item._make, self._sql.execute(f"SELECT * FROM items WHERE {condition}", values))

    def under(self, folder: Path) -> Iterator[Item]:
        prefix = os.fsencode(folder / "_")[:-1]
        return self.items("path >= ? AND path < ?", prefix, prefix[:-1] + bytes([prefix[-1] + 1]))

    def _of_rows(self, columns: str, table: str, rows: np.ndarray) -> list[Any]:
        query = f"SELECT row, {columns} FROM json_each(?) AS wanted CROSS JOIN {table} ON row = wanted.value"
        return self._sql.execute(query, [json.dumps(np.unique(rows).tolist())]).fetchall()

    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        """Of those of the rows that are alive."""
        found = self._of_rows("items.id, items.path, label, meta", "items", rows)
        return {row: (id, os.fsdecode(path), label, json.loads(meta or "{}")) for row, id, path, label, meta in found}

    def _as_arrays(self, found: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        values = np.frombuffer(b"".join([vector for _, vector in found]), "<f4")
        if len(values) != len(found) * self.settings.dim:
            raise sqlite3.DatabaseError("a vector has the wrong size")
        return np.array([row for row, _ in found], np.int64), values.reshape(len(found), self.settings.dim)

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows that are alive, ascending and each once, and their vectors."""
        return self._as_arrays(self._of_rows("vector", "vectors", rows))

    def vectors_in_order(self, rows: np.ndarray) -> np.ndarray:
        """One for each of the rows, which must be alive."""
        ascending, vectors = self.vectors(rows)
        return vectors[np.searchsorted(ascending, rows)]

    def all_vectors(self, after: int = 0, among: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Rows and their vectors, a few megabytes at a time: those after the row `after`, or those of `among`."""
        step = max(1, _VALUES_IN_A_CHUNK // self.settings.dim)
        if among is not None:
            yield from (self.vectors(among[start : start + step]) for start in range(0, len(among), step))
            return
        cursor = self._sql.execute("SELECT row, vector FROM vectors WHERE row > ? ORDER BY row", [after])
        while found := cursor.fetchmany(step):
            yield self._as_arrays(found)

    def labelled_vectors(self, among: np.ndarray | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """The label and the vector of each item that has a label, or of those of `among`."""
        query = "SELECT label, vector FROM items JOIN vectors USING (row) WHERE label IS NOT NULL "
        if among is None:
            found = self._sql.execute(query + "ORDER BY label")
        else:
            found = self._sql.execute(query + f"AND row {IS_AMONG}", [json.dumps(among.tolist())])
        return ((label, np.frombuffer(vector, "<f4")) for label, vector in found)

    def rows(self, condition: str = "1", *values: object) -> np.ndarray:
        found = self._sql.execute(f"SELECT row FROM items WHERE {condition}", values)
        return np.sort(np.fromiter((row for (row,) in found), np.int64))

    def touched(self) -> np.ndarray:
        return np.fromiter((row for (row,) in self._sql.execute("SELECT row FROM touched")), np.int64)

    def twins(self) -> dict[int, list[int]]:
        """For a row of the snapshot, the others that have its vector."""
        found = self._sql.execute("SELECT first, json_group_array(row) FROM twins GROUP BY first")
        return {first: json.loads(rows) for first, rows in found}

    def damping(self) -> np.ndarray:
        """See `naming.fit_damping`. It has no rows before the first calibration."""
        (stored,) = self._sql.execute("SELECT directions FROM damping").fetchone() or [b""]
        return np.frombuffer(stored, "<f4").reshape(-1, self.settings.dim)

    def set_damping(self, directions: np.ndarray) -> None:
        self._sql.execute("DELETE FROM damping")
        self._sql.execute("INSERT INTO damping VALUES (?)", [directions.astype("<f4").tobytes()])

    def columns(self) -> list[str]:
        """Those that came from tables."""
        return [key for (key,) in self._sql.execute("SELECT DISTINCT key FROM items, json_each(meta)")]

    def values_of(self, column: str) -> set[str]:
        """`column` is "label", "id" or one of `columns`."""
        if column in ("label", "id"):
            found = self._sql.execute(f"SELECT DISTINCT {column} FROM items WHERE {column} IS NOT NULL")
        else:
            found = self._sql.execute("SELECT DISTINCT value FROM items, json_each(meta) WHERE key = ?", [column])
        return {value for (value,) in found}

    def count_labels(self, among: np.ndarray | None = None) -> tuple[int, int]:
        """How many labels there are, and how many items have none."""
        query = "SELECT COUNT(DISTINCT label), COUNT(*) - COUNT(label) FROM items"
        if among is None:
            return self._sql.execute(query).fetchone()
        return self._sql.execute(f"{query} WHERE row {IS_AMONG}", [json.dumps(among.tolist())]).fetchone()

    def insert(self, item: Item, vector: np.ndarray) -> None:
        """Under a new row, whatever `item.row` is."""
        self.settings.last_row += 1
        self._sql.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (self.settings.last_row, *item[1:]))
        self.set_vector(self.settings.last_row, vector)
        self.classes.enter(item.label, vector)
        self.settings.count += 1
        self.settings.changes += 1
        self.settings.uncalibrated += 1

    def update(self, old: Item, new: Item) -> None:
        query = (
            "UPDATE items SET id = ?, path = ?, label = ?, meta = ?, stamp = ?, digest = ?, source = ? WHERE row = ?"
        )
        self._sql.execute(query, (*new[1:], old.row))
        if (new.id, new.path, new.label, new.meta) != (old.id, old.path, old.label, old.meta):
            self._touch([old.row])
        if new.label != old.label:
            (vector,) = self.vectors_in_order(np.array([old.row]))
            self.classes.leave(old.label, vector)
            self.classes.enter(new.label, vector)
            self.settings.uncalibrated += 1

    def _touch(self, rows: Iterable[int]) -> None:
        last = self.settings.snapshot["last_row"] if self.settings.snapshot else 0
        self._sql.executemany("INSERT OR IGNORE INTO touched VALUES (?)", ((row,) for row in rows if row <= last))

    def set_vector(self, row: int, vector: np.ndarray) -> None:
        """The classes' sums are wrong until `count_classes`."""
        self._sql.execute("REPLACE INTO vectors VALUES (?, ?)", (row, vector.astype("<f4", copy=False).tobytes()))

    def delete(self, rows: Collection[int]) -> None:
        for label, vector in self.labelled_vectors(np.array(list(rows), np.int64)):
            self.classes.leave(label, vector)
        self._touch(rows)
        for table in ("items", "vectors"):
            deleted = self._sql.executemany(f"DELETE FROM {table} WHERE row = ?", [(row,) for row in rows]).rowcount
        self.settings.count -= deleted
        self.settings.changes += deleted
        self.settings.uncalibrated += deleted
        self.deleted |= bool(deleted)

    def count_classes(self) -> None:
        self.classes.start_again(self.labelled_vectors(), self.settings.dim)

    def forget_snapshot(self) -> None:
        self.settings.snapshot, self.settings.changes = None, 0
        self._sql.execute("DELETE FROM touched")
        self._sql.execute("DELETE FROM twins")

    def add_twins(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Each pair is a row, and the first row that has its vector."""
        self._sql.executemany("INSERT INTO twins VALUES (?, ?)", pairs)

    def commit(self) -> None:
        """Make the changes so far visible and lasting, and begin the next transaction."""
        self.classes.flush()
        self.settings.revision += 1
        values = [(key, json.dumps(value)) for key, value in asdict(self.settings).items()]
        self._sql.executemany("REPLACE INTO settings VALUES (?, ?)", values)
        self._sql.execute("COMMIT")
        self._sql.execute("BEGIN")


def create_catalogue(folder: Path, settings: Settings) -> None:
    with _explained(folder), closing(sqlite3.connect(folder / CATALOGUE, isolation_level=None)) as connection:
        connection.executescript(_SCHEMA)
        for statement in _TABLES_OF_VERSION_2:
            connection.execute(statement)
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
            if stored["format_version"] == 1:
                stored |= _SETTINGS_OF_VERSION_2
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
