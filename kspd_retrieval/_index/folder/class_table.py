"""Each label's count and the sum of its vectors, kept in SQLite so that no query reads a whole class."""

import json
import sqlite3
from collections.abc import Collection, Iterable

import numpy as np

from ..class_sums import ClassSums, RunningSums

_HELD_BACK = 4096


class ClassTable:
    """The catalogue's table `classes`. Changes are gathered in memory, and written by `flush`."""

    def __init__(self, connection: sqlite3.Connection, dim: int) -> None:
        self._sql, self._dim, self._changes = connection, dim, RunningSums()

    def __len__(self) -> int:
        self.flush()
        return self._sql.execute("SELECT COUNT(*) FROM classes").fetchone()[0]

    def read(self, labels: Collection[str] | None = None) -> ClassSums:
        """Of all labels, or of those of `labels` that some image has."""
        self.flush()
        if labels is None:
            found = self._sql.execute("SELECT * FROM classes").fetchall()
        else:
            query = "SELECT classes.* FROM json_each(?) AS wanted CROSS JOIN classes ON label = wanted.value"
            found = self._sql.execute(query, [json.dumps(list(labels))]).fetchall()
        found.sort()
        totals = np.frombuffer(b"".join([total for _, _, total in found]), "<f4")
        if len(totals) != len(found) * self._dim:
            raise sqlite3.DatabaseError("a class's sum has the wrong size")
        counts = np.array([count for _, count, _ in found], np.int64)
        return ClassSums([label for label, _, _ in found], counts, totals.reshape(len(found), self._dim))

    def sizes(self) -> dict[str, int]:
        self.flush()
        return dict(self._sql.execute("SELECT label, count FROM classes"))

    def enter(self, label: str | None, vector: np.ndarray) -> None:
        self._change(label, vector, 1)

    def leave(self, label: str | None, vector: np.ndarray) -> None:
        self._change(label, -vector, -1)

    def _change(self, label: str | None, total: np.ndarray, count: int) -> None:
        self._changes.add(label, total, count)
        if len(self._changes.counts) >= _HELD_BACK:
            self.flush()

    def flush(self) -> None:
        sums, self._changes = self._changes, RunningSums()
        if not sums.counts:
            return
        before = self.read(sums.counts)
        for label, count, total in zip(before.labels, before.counts.tolist(), before.totals, strict=True):
            sums.add(label, total, count)
        for label, count in sums.counts.items():
            if count:
                total = sums.totals[label].astype("<f4").tobytes()
                self._sql.execute("REPLACE INTO classes VALUES (?, ?, ?)", (label, count, total))
            else:
                self._sql.execute("DELETE FROM classes WHERE label = ?", [label])

    def start_again(self, images: Iterable[tuple[str | None, np.ndarray]], dim: int) -> None:
        """Count from nothing, which also clears the rounding of many changes."""
        self._sql.execute("DELETE FROM classes")
        self._dim, self._changes = dim, RunningSums()
        for label, vector in images:
            self.enter(label, vector)
