"""An index's truth: its settings, items and vectors, in one SQLite file."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..._data import COPIES
from ..._files import BOX_MARK, atomically, file_of, stamp_of
from ..._models import CATALOGUE, classes_in
from ..catalogue import Catalogue, Entry, Item, Key
from ..class_sums import ClassSums
from .class_table import ClassTable
from .schema import FORMAT_VERSION, TABLES_OF_VERSION_2, FolderSettings

_HAS_A_CLASSMATE = "label IN (SELECT label FROM items GROUP BY label HAVING COUNT(label) > 1)"
IS_AMONG = "IN (SELECT value FROM json_each(?))"
_VALUES_IN_A_CHUNK = 2**22


class FolderCatalogue(Catalogue):
    """One transaction. A reader sees the index as it was when the transaction began."""

    settings: FolderSettings

    def __init__(self, connection: sqlite3.Connection, folder: Path, settings: FolderSettings) -> None:
        self._sql, self.folder, self.settings = connection, folder, settings
        self.classes = ClassTable(connection, settings.dim)
        self.deleted = False

    @property
    def is_current(self) -> bool:
        """False for version 1, which lacks some tables until a writer upgrades it."""
        return self.settings.format_version == FORMAT_VERSION

    @property
    def revision(self) -> object:
        settings = self.settings
        commit = settings.revision if self.is_current else stamp_of(self.folder / CATALOGUE)
        return commit, settings.last_row, settings.count, settings.model, settings.snapshot

    def upgrade(self) -> None:
        """Every writer begins with this."""
        if self.is_current:
            return
        for statement in TABLES_OF_VERSION_2:
            self._sql.execute(statement)
        self.settings.format_version = FORMAT_VERSION
        self.sum_classes_again()

    def items(self, condition: str = "1", *values: object) -> Iterator[Item]:
        return map(Item._make, self._sql.execute(f"SELECT * FROM items WHERE {condition}", values))

    def find(self, key: Key, value: str | bytes | None) -> Iterator[Item]:
        return self.items(f"{key} = ?", value)

    def listed(self, label: str | None, after: int, limit: int) -> list[Item]:
        if label is None:
            return list(self.items("row > ? ORDER BY row LIMIT ?", after, limit))
        return list(self.items("label = ? AND row > ? ORDER BY row LIMIT ?", label, after, limit))

    def under(self, folder: Path) -> Iterator[Item]:
        prefix = os.fsencode(folder / "_")[:-1]
        return self.items("path >= ? AND path < ?", prefix, prefix[:-1] + bytes([prefix[-1] + 1]))

    def boxes_in(self, file: Path) -> Iterator[Item]:
        prefix = os.fsencode(f"{file}{BOX_MARK}")
        return self.items("path > ? AND path < ?", prefix, prefix + b":")  # The digits come before the colon.

    def _of_rows(self, columns: str, table: str, rows: np.ndarray) -> list[Any]:
        query = f"SELECT row, {columns} FROM json_each(?) AS wanted CROSS JOIN {table} ON row = wanted.value"
        return self._sql.execute(query, [json.dumps(np.unique(rows).tolist())]).fetchall()

    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        found = self._of_rows("items.id, items.path, label, meta", "items", rows)
        return {row: (id, os.fsdecode(path), label, json.loads(meta or "{}")) for row, id, path, label, meta in found}

    def _as_arrays(self, found: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        values = np.frombuffer(b"".join([vector for _, vector in found]), "<f4")
        if len(values) != len(found) * self.settings.dim:
            raise sqlite3.DatabaseError("a vector has the wrong size")
        return np.array([row for row, _ in found], np.int64), values.reshape(len(found), self.settings.dim)

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._as_arrays(self._of_rows("vector", "vectors", rows))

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

    def sample(self, count: int, with_classmates: bool = False) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.rows(_HAS_A_CLASSMATE if with_classmates else "1"))[:count]

    def class_sizes(self) -> dict[str, int]:
        if self.is_current:
            return self.classes.sizes()
        return dict(self._sql.execute("SELECT label, COUNT(*) FROM items WHERE label IS NOT NULL GROUP BY label"))

    def count_classes(self) -> int:
        return len(self.classes) if self.is_current else self.count_labels()[0]

    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        return self.classes.read(labels)

    def trained_classes(self) -> list[str]:
        return classes_in(self.folder / self.settings.model)

    def is_copy(self, item: Item) -> bool:
        return item.file.parent == Path(self.settings.home, COPIES)

    def picture_of(self, item: Item) -> Path:
        if (home := self.settings.home) == str(self.folder):
            return item.file
        return Path(locate(str(item.file), home, self.folder))

    def spellings(self, path: Path) -> list[str]:
        """Also as it was before the index moved."""
        spellings, home = super().spellings(path), self.settings.home
        if home != str(self.folder) and path.drive == self.folder.drive:
            spellings.append(os.path.normpath(Path(home, os.path.relpath(path, self.folder))))
        return spellings

    def touched(self) -> np.ndarray:
        return np.fromiter((row for (row,) in self._sql.execute("SELECT row FROM touched")), np.int64)

    def twins(self) -> dict[int, list[int]]:
        """For a row of the snapshot, the others that have its vector."""
        found = self._sql.execute("SELECT first, json_group_array(row) FROM twins GROUP BY first")
        return {first: json.loads(rows) for first, rows in found}

    def damping(self) -> np.ndarray:
        (stored,) = self._sql.execute("SELECT directions FROM damping").fetchone() or [b""]
        return np.frombuffer(stored, "<f4").reshape(-1, self.settings.dim)

    def set_damping(self, directions: np.ndarray) -> None:
        self._sql.execute("DELETE FROM damping")
        self._sql.execute("INSERT INTO damping VALUES (?)", [directions.astype("<f4").tobytes()])

    def columns(self) -> list[str]:
        return [key for (key,) in self._sql.execute("SELECT DISTINCT key FROM items, json_each(meta)")]

    def values_of(self, column: str) -> set[str]:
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
        self.settings.last_row += 1
        self._sql.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (self.settings.last_row, *item[1:]))
        self.set_vector(self.settings.last_row, vector)
        self.classes.enter(item.label, vector)
        self.settings.count += 1
        self.settings.changes += 1
        self.settings.uncalibrated += 1

    def insert_copy(self, item: Item, vector: np.ndarray, content: bytes) -> None:
        with atomically(self.folder / COPIES / item.file) as partial:
            partial.write_bytes(content)
        copies = Path(self.settings.home, COPIES)  # A build's folder gets that name only at its end.
        self.insert(item._replace(path=os.fsencode(copies / item.file), source=os.fsencode(copies)), vector)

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
        """The classes' sums are wrong until `sum_classes_again`."""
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

    def sum_classes_again(self) -> None:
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


def locate(path: str, home: str, folder: Path) -> str:
    """Where an image is now: if the index has moved from `home`, and the image with it, at its new place."""
    if Path(path).drive != Path(home).drive:
        return path
    moved = os.path.normpath(folder / os.path.relpath(path, home))
    return moved if file_of(moved).exists() else path
