"""Keeps the class sums of `class_sums.py` in the catalogue's table `classes`."""

import json
import sqlite3
from collections.abc import Collection, Iterable

import numpy as np

from ..class_sums import ClassSums, RunningSums

_MAX_PENDING_CLASSES = 4096


class ClassTable:
    """The table `classes`. Changes are collected in memory, and written before the next read."""

    def __init__(self, connection: sqlite3.Connection, dim: int) -> None:
        self._sql = connection
        self._dim = dim
        self._pending = RunningSums()

    def __len__(self) -> int:
        self.flush()
        return self._sql.execute("SELECT COUNT(*) FROM classes").fetchone()[0]

    def read(self, labels: Collection[str] | None = None) -> ClassSums:
        """Return the sums of these classes, or of all. Labels without images are left out."""
        self.flush()
        if labels is None:
            found = self._sql.execute("SELECT * FROM classes").fetchall()
        else:
            # In SQLite, CROSS JOIN fixes the order of the loops, so each label is one lookup.
            query = "SELECT classes.* FROM json_each(?) AS wanted CROSS JOIN classes ON label = wanted.value"
            found = self._sql.execute(query, [json.dumps(list(labels))]).fetchall()
        found.sort()
        found_labels = [label for label, _, _ in found]
        counts = np.array([count for _, count, _ in found], np.int64)
        totals = np.frombuffer(b"".join([total for _, _, total in found]), "<f4")
        if len(totals) != len(found) * self._dim:
            raise sqlite3.DatabaseError("a class's sum has the wrong size")
        return ClassSums(found_labels, counts, totals.reshape(len(found), self._dim))

    def sizes(self) -> dict[str, int]:
        self.flush()
        return dict(self._sql.execute("SELECT label, count FROM classes"))

    def add_image(self, label: str | None, vector: np.ndarray) -> None:
        self._change(label, vector, 1)

    def remove_image(self, label: str | None, vector: np.ndarray) -> None:
        self._change(label, -vector, -1)

    def _change(self, label: str | None, total: np.ndarray, count: int) -> None:
        self._pending.add(label, total, count)
        if len(self._pending.counts) >= _MAX_PENDING_CLASSES:
            self.flush()

    def flush(self) -> None:
        """Add the pending changes to the table. A class with no images left is deleted."""
        sums = self._pending
        if not sums.counts:
            return
        self._pending = RunningSums()  # This comes first, since `read` flushes too.
        old = self.read(sums.counts)
        for label, count, total in zip(old.labels, old.counts.tolist(), old.totals, strict=True):
            sums.add(label, total, count)
        for label, count in sums.counts.items():
            if count:
                total = sums.totals[label].astype("<f4").tobytes()
                self._sql.execute("REPLACE INTO classes VALUES (?, ?, ?)", (label, count, total))
            else:
                self._sql.execute("DELETE FROM classes WHERE label = ?", [label])

    def recompute(self, images: Iterable[tuple[str | None, np.ndarray]], dim: int) -> None:
        """Replace the table with the sums of `images`. This also clears the rounding errors."""
        self._sql.execute("DELETE FROM classes")
        self._dim = dim
        self._pending = RunningSums()
        for label, vector in images:
            self.add_image(label, vector)
