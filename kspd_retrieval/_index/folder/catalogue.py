"""The `Catalogue` of an index in a folder: its settings, items and vectors, in one SQLite file."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._data import COPIES
from ..._files import BOX_MARK, atomically, file_of, stamp_of
from ..._models import CATALOGUE, classes_in
from ..catalogue import Catalogue, Entry, Item, Key
from ..class_sums import ClassSums
from ..filters import OWN_COLUMNS
from .class_table import ClassTable
from .schema import FORMAT_VERSION, TABLES_OF_VERSION_2, FolderSettings

# SQL limits the number of parameters, so a list of values is passed as one parameter, in JSON.
IS_AMONG = "IN (SELECT value FROM json_each(?))"
_ANY_ITEM = "1"
_HAS_A_CLASSMATE = "label IN (SELECT label FROM items GROUP BY label HAVING COUNT(label) > 1)"
_VALUES_IN_A_CHUNK = 2**22


class LabelCounts(NamedTuple):
    labels: int
    unlabelled_items: int


class FolderCatalogue(Catalogue):
    """One SQLite transaction. A reader sees the index as it was when the transaction began."""

    settings: FolderSettings

    def __init__(self, connection: sqlite3.Connection, folder: Path, settings: FolderSettings) -> None:
        self._sql = connection
        self.folder = folder
        self.settings = settings
        self.classes = ClassTable(connection, settings.dim)
        self.has_deleted = False

    @property
    def has_latest_format(self) -> bool:
        """False for format version 1, which lacks some tables until a writer upgrades it."""
        return self.settings.format_version == FORMAT_VERSION

    @property
    def revision(self) -> object:
        settings = self.settings
        # Format version 1 does not count its commits, so the file's stamp is used instead.
        commit = settings.revision if self.has_latest_format else stamp_of(self.folder / CATALOGUE)
        return commit, settings.last_row, settings.count, settings.model, settings.snapshot

    def upgrade(self) -> None:
        """Bring the catalogue to the latest format. Every writer must call this first."""
        if self.has_latest_format:
            return
        for statement in TABLES_OF_VERSION_2:
            self._sql.execute(statement)
        self.settings.format_version = FORMAT_VERSION
        self.recompute_class_sums()

    def items(self, condition: str = _ANY_ITEM, *values: object) -> Iterator[Item]:
        """Return the items that meet an SQL condition, whose placeholders take `values`."""
        return map(Item._make, self._sql.execute(f"SELECT * FROM items WHERE {condition}", values))

    def rows(self, condition: str = _ANY_ITEM, *values: object) -> np.ndarray:
        """Return the sorted rows of the items that meet an SQL condition."""
        found = self._sql.execute(f"SELECT row FROM items WHERE {condition}", values)
        return np.sort(np.fromiter((row for (row,) in found), np.int64))

    def find(self, key: Key, value: str | bytes | None) -> Iterator[Item]:
        return self.items(f"{key} = ?", value)

    def listed(self, label: str | None, after: int, limit: int) -> list[Item]:
        if label is None:
            return list(self.items("row > ? ORDER BY row LIMIT ?", after, limit))
        return list(self.items("label = ? AND row > ? ORDER BY row LIMIT ?", label, after, limit))

    def under(self, folder: Path) -> Iterator[Item]:
        # The paths with a prefix are one range in sorted order, which SQLite's index can find.
        prefix = os.fsencode(folder / "_")[:-1]  # It ends in one separator, even for the root.
        end = prefix[:-1] + bytes([prefix[-1] + 1])
        return self.items("path >= ? AND path < ?", prefix, end)

    def boxes_in(self, file: Path) -> Iterator[Item]:
        prefix = os.fsencode(f"{file}{BOX_MARK}")
        end = prefix + b":"  # A box begins with a digit, and the colon follows "9" in ASCII.
        return self.items("path > ? AND path < ?", prefix, end)

    def _select_rows(self, columns: str, table: str, rows: np.ndarray) -> list[Any]:
        """Return the row and these columns for each distinct row that exists, sorted by row."""
        # In SQLite, CROSS JOIN fixes the order of the loops, so the result is in the list's order.
        query = f"SELECT row, {columns} FROM json_each(?) AS wanted CROSS JOIN {table} ON row = wanted.value"
        return self._sql.execute(query, [json.dumps(np.unique(rows).tolist())]).fetchall()

    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        found = self._select_rows("items.id, items.path, label, meta", "items", rows)
        entries = {}
        for row, id, path, label, meta in found:
            entries[row] = id, os.fsdecode(path), label, json.loads(meta or "{}")
        return entries

    def _as_arrays(self, found: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Turn pairs of a row and a vector's bytes into rows, (n,), and vectors, (n, dim)."""
        values = np.frombuffer(b"".join([vector for _, vector in found]), "<f4")
        if len(values) != len(found) * self.settings.dim:
            raise sqlite3.DatabaseError("a vector has the wrong size")
        rows = np.array([row for row, _ in found], np.int64)
        return rows, values.reshape(len(found), self.settings.dim)

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._as_arrays(self._select_rows("vector", "vectors", rows))

    def all_vectors(self, after: int = 0, among: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield rows and their vectors, in chunks of 16 MB.

        It reads the rows in `among` if that is given, and otherwise all rows after the row `after`.
        """
        chunk_size = max(1, _VALUES_IN_A_CHUNK // self.settings.dim)
        if among is not None:
            for start in range(0, len(among), chunk_size):
                yield self.vectors(among[start : start + chunk_size])
            return
        query = "SELECT row, vector FROM vectors WHERE row > ? ORDER BY row"
        cursor = self._sql.execute(query, [after])
        while found := cursor.fetchmany(chunk_size):
            yield self._as_arrays(found)

    def labelled_vectors(self, among: np.ndarray | None = None) -> Iterator[tuple[str, np.ndarray]]:
        """Return each labelled item's label and vector, from all rows or from the rows `among`."""
        query = "SELECT label, vector FROM items JOIN vectors USING (row) WHERE label IS NOT NULL "
        if among is None:
            found = self._sql.execute(query + "ORDER BY label")
        else:
            found = self._sql.execute(query + f"AND row {IS_AMONG}", [json.dumps(among.tolist())])
        return ((label, np.frombuffer(vector, "<f4")) for label, vector in found)

    def sample(self, count: int, with_classmates: bool = False) -> np.ndarray:
        rows = self.rows(_HAS_A_CLASSMATE if with_classmates else _ANY_ITEM)
        return np.random.default_rng(0).permutation(rows)[:count]

    def class_sizes(self) -> dict[str, int]:
        if self.has_latest_format:
            return self.classes.sizes()
        query = "SELECT label, COUNT(*) FROM items WHERE label IS NOT NULL GROUP BY label"
        return dict(self._sql.execute(query))

    def count_classes(self) -> int:
        if self.has_latest_format:
            return len(self.classes)
        return self.count_labels().labels

    def count_labels(self, among: np.ndarray | None = None) -> LabelCounts:
        """Count the distinct labels and the unlabelled items, in all rows or in those `among`."""
        query = "SELECT COUNT(DISTINCT label), COUNT(*) - COUNT(label) FROM items"
        if among is None:
            found = self._sql.execute(query)
        else:
            found = self._sql.execute(f"{query} WHERE row {IS_AMONG}", [json.dumps(among.tolist())])
        return LabelCounts(*found.fetchone())

    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        return self.classes.read(labels)

    def trained_classes(self) -> list[str]:
        return classes_in(self.folder / self.settings.model)

    def is_copy(self, item: Item) -> bool:
        return item.file.parent == Path(self.settings.home, COPIES)

    def picture_of(self, item: Item) -> Path:
        if self.settings.home == str(self.folder):
            return item.file
        return Path(locate(str(item.file), self.settings.home, self.folder))

    def spellings(self, path: Path) -> list[str]:
        """If the index has moved, these include the path that the file had before the move."""
        spellings = super().spellings(path)
        home = self.settings.home
        if home != str(self.folder) and path.drive == self.folder.drive:
            spellings.append(os.path.normpath(Path(home, os.path.relpath(path, self.folder))))
        return spellings

    def touched(self) -> np.ndarray:
        """Return the rows of the snapshot that were changed or removed after it was written."""
        found = self._sql.execute("SELECT row FROM touched")
        return np.fromiter((row for (row,) in found), np.int64)

    def twins(self) -> dict[int, list[int]]:
        """Return, for a row of the snapshot, the rows that were left out for having its vector."""
        found = self._sql.execute("SELECT first, json_group_array(row) FROM twins GROUP BY first")
        return {first: json.loads(rows) for first, rows in found}

    def damping(self) -> np.ndarray:
        found = self._sql.execute("SELECT directions FROM damping").fetchone()
        content = found[0] if found else b""
        return np.frombuffer(content, "<f4").reshape(-1, self.settings.dim)

    def set_damping(self, directions: np.ndarray) -> None:
        self._sql.execute("DELETE FROM damping")
        self._sql.execute("INSERT INTO damping VALUES (?)", [directions.astype("<f4").tobytes()])

    def columns(self) -> list[str]:
        found = self._sql.execute("SELECT DISTINCT key FROM items, json_each(meta)")
        return [key for (key,) in found]

    def values_of(self, column: str) -> set[str]:
        if column in OWN_COLUMNS:
            query = f"SELECT DISTINCT {column} FROM items WHERE {column} IS NOT NULL"
            found = self._sql.execute(query)
        else:
            query = "SELECT DISTINCT value FROM items, json_each(meta) WHERE key = ?"
            found = self._sql.execute(query, [column])
        return {value for (value,) in found}

    def insert(self, item: Item, vector: np.ndarray) -> None:
        self.settings.last_row += 1
        row = self.settings.last_row
        _, *fields = item
        self._sql.execute("INSERT INTO items VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (row, *fields))
        self.set_vector(row, vector)
        self.classes.add_image(item.label, vector)
        self.settings.count += 1
        self.settings.changes += 1
        self.settings.uncalibrated += 1

    def insert_copy(self, item: Item, vector: np.ndarray, content: bytes) -> None:
        with atomically(self.folder / COPIES / item.file) as partial:
            partial.write_bytes(content)
        # The path is stored under `home`, since during a build `folder` is the staging folder.
        copies = Path(self.settings.home, COPIES)
        stored = item._replace(path=os.fsencode(copies / item.file), source=os.fsencode(copies))
        self.insert(stored, vector)

    def update(self, old: Item, new: Item) -> None:
        assignments = "id = ?, path = ?, label = ?, meta = ?, stamp = ?, digest = ?, source = ?"
        _, *fields = new
        self._sql.execute(f"UPDATE items SET {assignments} WHERE row = ?", (*fields, old.row))
        # These four fields are the ones that the mirror repeats.
        if (new.id, new.path, new.label, new.meta) != (old.id, old.path, old.label, old.meta):
            self._mark_touched([old.row])
        if new.label != old.label:
            (vector,) = self.vectors_in_order(np.array([old.row]))
            self.classes.remove_image(old.label, vector)
            self.classes.add_image(new.label, vector)
            self.settings.uncalibrated += 1

    def _mark_touched(self, rows: Iterable[int]) -> None:
        snapshot = self.settings.snapshot
        last_row = snapshot["last_row"] if snapshot else 0
        in_snapshot = ((row,) for row in rows if row <= last_row)
        self._sql.executemany("INSERT OR IGNORE INTO touched VALUES (?)", in_snapshot)

    def set_vector(self, row: int, vector: np.ndarray) -> None:
        """Store a row's vector. The caller must update the class sums, or have them recomputed."""
        content = vector.astype("<f4", copy=False).tobytes()
        self._sql.execute("REPLACE INTO vectors VALUES (?, ?)", (row, content))

    def delete(self, rows: Collection[int]) -> None:
        for label, vector in self.labelled_vectors(np.array(list(rows), np.int64)):
            self.classes.remove_image(label, vector)
        self._mark_touched(rows)
        parameters = [(row,) for row in rows]
        self._sql.executemany("DELETE FROM items WHERE row = ?", parameters)
        deleted = self._sql.executemany("DELETE FROM vectors WHERE row = ?", parameters).rowcount
        self.settings.count -= deleted
        self.settings.changes += deleted
        self.settings.uncalibrated += deleted
        if deleted:
            self.has_deleted = True

    def recompute_class_sums(self) -> None:
        self.classes.recompute(self.labelled_vectors(), self.settings.dim)

    def forget_snapshot(self) -> None:
        self.settings.snapshot = None
        self.settings.changes = 0
        self._sql.execute("DELETE FROM touched")
        self._sql.execute("DELETE FROM twins")

    def add_twins(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Record pairs of a row and the first row that has the same vector. See `twins`."""
        self._sql.executemany("INSERT INTO twins VALUES (?, ?)", pairs)

    def commit(self) -> None:
        """Store the changes so far, make them visible, and begin the next transaction."""
        self.classes.flush()
        self.settings.revision += 1
        values = [(key, json.dumps(value)) for key, value in asdict(self.settings).items()]
        self._sql.executemany("REPLACE INTO settings VALUES (?, ?)", values)
        self._sql.execute("COMMIT")
        self._sql.execute("BEGIN")


def locate(path: str, home: str, folder: Path) -> str:
    """Return where an image is now, after its index has moved from `home` to `folder`.

    If a file exists at the same place relative to the index, the image has moved with the index.
    Otherwise its stored `path` is returned.
    """
    if Path(path).drive != Path(home).drive:
        return path
    moved = os.path.normpath(folder / os.path.relpath(path, home))
    return moved if file_of(moved).exists() else path
