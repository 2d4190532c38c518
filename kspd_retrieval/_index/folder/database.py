"""The tables of an index's SQLite file, and one transaction on them."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..._errors import require_format
from ..._files import file_of
from ..._recognition import ClassSums
from ..records import Listed, Record
from ..store import BATCH, batches

FORMAT_VERSION = 3
# The two tables that every format version has.
FIRST_TABLES = (
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE vectors (row INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
)
TABLES = (
    # The fields of a `Record`. A row number is never used twice. See `Homes` for `home`.
    """CREATE TABLE records (
        row INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, path BLOB, home INTEGER NOT NULL,
        label TEXT, meta TEXT NOT NULL, listed TEXT, removed REAL, picture TEXT, source BLOB,
        stamp TEXT, digest TEXT, generation INTEGER NOT NULL
    )""",
    *(f"CREATE INDEX records_by_{key} ON records ({key})" for key in ("path", "label", "digest", "generation")),
    "CREATE TABLE class_sums (label TEXT PRIMARY KEY, count INTEGER NOT NULL, total BLOB NOT NULL)",
    "CREATE TABLE documents (kind TEXT, name TEXT, content BLOB NOT NULL, PRIMARY KEY (kind, name))",
    # The rows that were written or deleted since the snapshot, with the revision that last did so.
    "CREATE TABLE changes (row INTEGER PRIMARY KEY, revision INTEGER NOT NULL)",
)
_FIELDS = "id, path, home, label, meta, listed, removed, picture, source, stamp, digest, generation"
# A path keeps its `home` for as long as it stays the same, so the image can still be found if it follows later.
_PUT = f"""
INSERT INTO records ({_FIELDS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
({_FIELDS}) = ({", ".join(f"excluded.{name}" for name in _FIELDS.split(", "))})
""".replace("excluded.home", "CASE WHEN path IS excluded.path THEN home ELSE excluded.home END")
LIVE = "removed IS NULL"


@dataclass(frozen=True)
class Homes:
    """The places where the index has been, in order. The last is where it is now.

    A stored path is never rewritten when the index moves, since its photographs may follow later, or not at all.
    Its `home` is the position in this list of the place where the index was when the path was written.
    """

    places: list[str]

    @property
    def now(self) -> int:
        return len(self.places) - 1

    def locate(self, path: str, home: int) -> str:
        """Return where the file is, if it has kept its place relative to the index. Otherwise return `path`."""
        for former in self.places[home:-1]:
            moved = _carried(path, former, self.places[-1])
            if is_there(moved):
                return moved
        return path

    def spellings(self, path: str) -> set[str]:
        """Return what a stored path may be, if it is located at `path`."""
        return {path, *(_carried(path, self.places[-1], former) for former in self.places[:-1])}


def _carried(path: str, start: str, end: str) -> str:
    """Return the path that stands to the folder `end` as `path` stands to the folder `start`."""
    if os.path.splitdrive(path)[0] != os.path.splitdrive(start)[0]:
        return path
    file, zero, split = path.partition("\0")  # A source may end in a split.
    return os.path.normpath(f"{end}{os.sep}{os.path.relpath(file, start)}") + zero + split


def is_there(path: str) -> bool:
    return os.path.exists(file_of(path.partition("\0")[0]))  # noqa: PTH110 (Path.exists raises where we may not look)


def read_settings(connection: sqlite3.Connection, folder: Path) -> dict[str, Any]:
    try:
        settings = {key: json.loads(value) for key, value in connection.execute("SELECT * FROM settings")}
    except ValueError as error:
        raise sqlite3.DatabaseError(f"its settings cannot be read: {error}") from error
    require_format(f"The index {folder}", settings.get("format_version"), FORMAT_VERSION)
    if not {"model", "dim", "preset", "count", "snapshot"} <= settings.keys():
        raise sqlite3.DatabaseError("some of its settings are missing")
    return settings


def _as_json(meta: Any) -> str:
    return json.dumps(dict(meta)) if meta else "{}"


@dataclass
class Database:
    """One transaction. A reader sees the index as it was when the transaction began.

    Attributes:
        settings: The table of that name. Besides the fields of `Settings` it has `format_version`, the `count` of
            images, the `homes`, the number of commits as `revision`, and the `snapshot`'s description.
        home: Where the index is.
        pictures: The files that a writer has written (True), and those that it deletes once it has committed (False).
    """

    sql: sqlite3.Connection
    settings: dict[str, Any]
    home: Path
    pictures: dict[Path, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        places = self.settings["homes"]
        if places[-1] != str(self.home):
            places.append(str(self.home))
        self.homes = Homes(places)

    def commit(self) -> None:
        self.settings["revision"] += 1
        values = [(key, json.dumps(value)) for key, value in self.settings.items()]
        self.sql.executemany("REPLACE INTO settings VALUES (?, ?)", values)
        self.sql.execute("COMMIT")

    def value(self, query: str, *parameters: object) -> Any:
        return self.sql.execute(query, parameters).fetchone()[0]

    def rows(self, query: str, *parameters: object) -> np.ndarray:
        return np.fromiter((row for (row,) in self.sql.execute(query, parameters)), np.int64)

    def among(self, query: str, values: Collection[object]) -> Iterator[Any]:
        """Run a query that ends in IN, for any number of values."""
        for batch in batches(values):
            yield from self.sql.execute(f"{query} ({', '.join('?' * len(batch))})", batch)

    def records(self, condition: str, *parameters: object) -> dict[int, Record]:
        """Return the records that meet an SQL condition, by row."""
        return dict(map(self._decoded, self.sql.execute(f"SELECT * FROM records WHERE {condition}", parameters)))

    def records_among(self, key: str, values: Collection[object]) -> dict[int, Record]:
        return dict(map(self._decoded, self.among(f"SELECT * FROM records WHERE {key} IN", values)))

    def _decoded(self, fields: Sequence[Any]) -> tuple[int, Record]:
        row, id, path, home, label, meta, listed, removed, picture, source, *rest = fields
        path, source = (stored and self.homes.locate(os.fsdecode(stored), home) for stored in (path, source))
        listed = listed and Listed(*json.loads(listed))
        return row, Record(id, path, label, json.loads(meta), listed, removed, picture, source, *rest)

    def encoded(self, record: Record) -> tuple[Any, ...]:
        """Return the record's `_FIELDS`. Paths are bytes, since a file's name need not be valid Unicode."""
        path, source = (text and os.fsencode(text) for text in (record.path, record.source))
        listed = record.listed and json.dumps([record.listed.label, dict(record.listed.meta)])
        own = record.label, _as_json(record.meta), listed, record.removed, record.picture
        return record.id, path, self.homes.now, *own, source, record.stamp, record.digest, record.generation

    def as_vectors(self, blobs: Sequence[bytes]) -> np.ndarray:
        values = np.frombuffer(bytearray().join(blobs), "<f4")
        if len(values) != len(blobs) * self.settings["dim"]:
            raise sqlite3.DatabaseError("a vector has the wrong size")
        return values.reshape(len(blobs), self.settings["dim"])

    def vectors(self, ids: Sequence[str]) -> np.ndarray:
        stored = dict(self.among("SELECT id, vector FROM records JOIN vectors USING (row) WHERE id IN", ids))
        return self.as_vectors([stored[id] for id in ids])

    def put(self, records: Sequence[Record], vectors: np.ndarray | None) -> None:
        ids = [record.id for record in records]
        if vectors is None:
            vectors = self.vectors(ids)
        self._tally(ids, -1)
        self.sql.executemany(_PUT, map(self.encoded, records))
        blobs = (vector.tobytes() for vector in vectors.astype("<f4", copy=False))
        self.sql.executemany(
            "REPLACE INTO vectors SELECT row, ? FROM records WHERE id = ?", zip(blobs, ids, strict=True)
        )
        self._mark_changed(ids)
        self._tally(ids, +1)

    def delete(self, ids: Sequence[str]) -> None:
        self._tally(ids, -1)
        self._mark_changed(ids)
        self.sql.executemany("DELETE FROM vectors WHERE row = (SELECT row FROM records WHERE id = ?)", zip(ids))
        self.sql.executemany("DELETE FROM records WHERE id = ?", zip(ids))

    def _mark_changed(self, ids: Sequence[str]) -> None:
        query = f"REPLACE INTO changes SELECT row, {self.settings['revision'] + 1} FROM records WHERE id = ?"
        self.sql.executemany(query, zip(ids))

    def _tally(self, ids: Sequence[str], sign: int) -> None:
        """Add these stored images to the count and to their classes' sums, or with the sign -1 take them out."""
        images = list(
            self.among(f"SELECT label, vector FROM records JOIN vectors USING (row) WHERE {LIVE} AND id IN", ids)
        )
        self.settings["count"] += sign * len(images)
        change = ClassSums.of(
            [label for label, _ in images], sign * self.as_vectors([blob for _, blob in images]), sign
        )
        sums = ClassSums.joined([self.class_sums(change.labels), change])
        rows = zip(sums.labels, sums.counts.tolist(), map(np.ndarray.tobytes, sums.totals.astype("<f4")), strict=True)
        self.sql.executemany("REPLACE INTO class_sums VALUES (?, ?, ?)", rows)
        self.sql.executemany("DELETE FROM class_sums WHERE label = ? AND count = 0", zip(sums.labels))

    def tally_all(self) -> None:
        """Count the images and sum the classes, in tables that have neither yet."""
        self.settings["count"] = 0
        for ids in batches([id for (id,) in self.sql.execute("SELECT id FROM records ORDER BY label")], BATCH):
            self._tally(ids, +1)

    def class_sums(self, labels: Collection[str] | None) -> ClassSums:
        query = "SELECT * FROM class_sums"
        found = sorted(self.sql.execute(query) if labels is None else self.among(f"{query} WHERE label IN", labels))
        counts = np.array([count for _, count, _ in found], np.int64)
        return ClassSums([label for label, _, _ in found], counts, self.as_vectors([total for _, _, total in found]))


def create_database(file: Path, settings: dict[str, Any], home: Path) -> None:
    connection = sqlite3.connect(file, isolation_level=None)
    try:
        pragmas = "PRAGMA page_size = 16384", "PRAGMA auto_vacuum = FULL", "PRAGMA journal_mode = WAL"
        for statement in (*pragmas, "BEGIN", *FIRST_TABLES, *TABLES):
            connection.execute(statement)
        empty = {"format_version": FORMAT_VERSION, "count": 0, "homes": [str(home)], "revision": 0, "snapshot": None}
        Database(connection, settings | empty, home).commit()
    finally:
        connection.close()
