"""The tables of a folder's SQLite file."""

from dataclasses import dataclass
from typing import Any

from ..catalogue import Settings

FORMAT_VERSION = 2
TABLES_OF_VERSION_1 = """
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
TABLES_OF_VERSION_2 = (
    "CREATE TABLE classes (label TEXT PRIMARY KEY, count INTEGER NOT NULL, total BLOB NOT NULL)",
    # The snapshot's rows that have been changed or removed since.
    "CREATE TABLE touched (row INTEGER PRIMARY KEY)",
    # Rows that the snapshot leaves out, since it holds the same vector under the row `first`.
    "CREATE TABLE twins (row INTEGER PRIMARY KEY, first INTEGER NOT NULL)",
    "CREATE TABLE damping (directions BLOB NOT NULL)",
)
SETTINGS_OF_VERSION_2 = {"revision": 0, "calibration": None, "uncalibrated": 0}


@dataclass(kw_only=True)
class FolderSettings(Settings):
    """The catalogue's table `settings`. `model` is also the name of the model's folder.

    Attributes:
        home: Where the index was when its paths were written.
        last_row: The newest row. No row's number is used twice, so a removed one stays dead in a snapshot.
        changes: Rows added or removed since the snapshot.
        snapshot: The fields of its `SnapshotInfo`.
        revision: The number of commits.
    """

    home: str
    last_row: int = 0
    changes: int = 0
    snapshot: dict[str, Any] | None = None
    revision: int = 0
    format_version: int = FORMAT_VERSION
