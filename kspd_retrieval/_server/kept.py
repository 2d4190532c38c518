"""Keeps a server's queries for review, in an SQLite file of their own, so that no query writes to the index."""

import io
import json
import random
import sqlite3
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .._data import ImageSource, cache_folder, thumbnail
from .._errors import KSPDError, require_format
from .._files import digest_of
from .._index import BrowsableIndex, Embedding, Result
from .._search import average_linkage

FORMAT_VERSION = 1
MOST_BYTES = 2**30
# Labels for the doubtful queries alone would calibrate an index to answer nothing. So this share of all is listed too.
SAMPLED_SHARE = 0.2
_SIDE = 1024
_MOST_LISTED = 2000
_ALIKE = 0.6  # The mean cosine within a group.
_TABLES = """
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS queries (
        id TEXT PRIMARY KEY, time REAL, label TEXT, probability REAL, known INTEGER, is_sampled INTEGER,
        handled TEXT, expires REAL, size INTEGER, model TEXT, vector BLOB, picture BLOB
    );
    CREATE INDEX IF NOT EXISTS by_time ON queries (time, size, expires);
"""


class Kept(NamedTuple):
    id: str
    time: float
    label: str | None
    probability: float
    known: bool
    is_sampled: bool


class KeptQueries:
    """With no `days`, it keeps nothing new, and lets what an earlier server kept run out."""

    def __init__(self, file: Path, days: float | None) -> None:
        self.file, self.days = file, days
        self.expire()

    @classmethod
    def of(cls, index: BrowsableIndex, days: float | None) -> Self:
        if index.folder:
            return cls(index.folder / "queries.sqlite", days)
        return cls(cache_folder() / "queries" / f"{digest_of(index.name.encode())}.sqlite", days)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            if self.days and not self.file.exists():
                self.file.parent.mkdir(parents=True, exist_ok=True)
                self.file.touch(0o600)
            with (
                closing(sqlite3.connect(self.file if self.file.exists() else ":memory:", 30)) as connection,
                connection,
            ):
                if version := connection.execute("PRAGMA user_version").fetchone()[0]:
                    require_format(str(self.file), version, FORMAT_VERSION)
                else:
                    connection.executescript(f"{_TABLES} PRAGMA user_version = {FORMAT_VERSION};")
                connection.execute("PRAGMA secure_delete = ON")
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise KSPDError(
                f"Cannot use the kept queries in {self.file} ({error}). Check its disk and its rights, or delete it."
            ) from error

    def keep(self, image: ImageSource, embedding: Embedding, result: Result) -> None:
        """The copy has no EXIF, which could say where its sender was."""
        thumbnail(image, _SIDE).save(picture := io.BytesIO(), "JPEG", quality=90, exif=b"", comment=b"")
        now, vector = time.time(), embedding.vector.astype("<f4").tobytes()
        kept = Kept(
            uuid.uuid4().hex, now, result.label, result.probability, result.known, random.random() < SAMPLED_SHARE
        )
        rest = (
            None,
            now + 86_400 * (self.days or 0),
            picture.tell() + len(vector),
            embedding.model,
            vector,
            picture.getvalue(),
        )
        with self._open() as connection:
            connection.execute(
                f"INSERT INTO queries VALUES ({', '.join('?' * (len(kept) + len(rest)))})", (*kept, *rest)
            )
            if connection.execute("SELECT SUM(size) FROM queries").fetchone()[0] > MOST_BYTES:
                totals = "SELECT rowid, SUM(size) OVER (ORDER BY time DESC) AS total FROM queries"
                connection.execute(
                    f"DELETE FROM queries WHERE rowid IN (SELECT rowid FROM ({totals}) WHERE total > ?)",
                    [0.95 * MOST_BYTES],
                )

    def expire(self) -> None:
        """A server that keeps queries for fewer days than an earlier one holds those to its own limit."""
        now = time.time()
        with self._open() as connection:
            oldest = now - 86_400 * self.days if self.days else 0
            connection.execute("DELETE FROM queries WHERE expires < ? OR time < ?", (now, oldest))

    def groups(self, everything: bool = False, undone: Sequence[str] = ()) -> list[list[Kept]]:
        """Return the latest doubtful and sampled queries, alike ones together. The largest group comes first.

        Those that were handled are left out, unless that was by one of the changes that are `undone`.
        """
        is_open = "(handled IS NULL OR handled IN (SELECT value FROM json_each(?)))"
        wanted = f"{is_open} AND expires >= ? AND (? OR is_sampled OR NOT known) ORDER BY time DESC LIMIT ?"
        with self._open() as connection:
            query = f"SELECT {', '.join(Kept._fields)}, model, vector FROM queries WHERE {wanted}"
            rows = connection.execute(query, (json.dumps(undone), time.time(), everything, _MOST_LISTED)).fetchall()
        groups: dict[object, list[Kept]] = {}
        for model in {row[-2] for row in rows}:
            own = [row for row in rows if row[-2] == model]
            numbers = average_linkage(np.stack([np.frombuffer(row[-1], "<f4") for row in own]), _ALIKE)
            for number, row in zip(numbers.tolist(), own, strict=True):
                groups.setdefault((model, number), []).append(Kept(*row[:-2]))
        return sorted(groups.values(), key=lambda group: (-len(group), -group[0].time))

    def pictures(self, ids: Sequence[str]) -> dict[str, tuple[bytes, bool]]:
        """Return the JPEG of each query that is still kept, and whether it is of the sample."""
        query = (
            f"SELECT id, picture, is_sampled FROM queries WHERE expires >= ? AND id IN ({', '.join('?' * len(ids))})"
        )
        with self._open() as connection:
            return {
                id: (picture, bool(sampled)) for id, picture, sampled in connection.execute(query, (time.time(), *ids))
            }

    def mark(self, ids: Sequence[str], handled: str | None) -> None:
        """`handled` is the id of the change that labelled them, or any other text if they were dismissed."""
        with self._open() as connection:
            connection.executemany("UPDATE queries SET handled = ? WHERE id = ?", [(handled, id) for id in ids])

    def delete(self, ids: Sequence[str]) -> None:
        with self._open() as connection:
            connection.executemany("DELETE FROM queries WHERE id = ?", zip(ids))
