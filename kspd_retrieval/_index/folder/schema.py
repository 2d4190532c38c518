"""Defines the tables of the catalogue's SQLite file, and the settings that it stores."""

from dataclasses import dataclass
from typing import Any

from ..catalogue import Settings

FORMAT_VERSION = 2
# This script leaves its transaction open, so that the tables and the settings appear together.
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
# The tables that version 2 has in addition.
TABLES_OF_VERSION_2 = (
    # Each class's number of images and the sum of their vectors. See `ClassTable`.
    "CREATE TABLE classes (label TEXT PRIMARY KEY, count INTEGER NOT NULL, total BLOB NOT NULL)",
    # The rows of the snapshot that were changed or removed after it was written.
    "CREATE TABLE touched (row INTEGER PRIMARY KEY)",
    # The rows that the snapshot leaves out, because it has the same vector under the row `first`.
    "CREATE TABLE twins (row INTEGER PRIMARY KEY, first INTEGER NOT NULL)",
    # The result of `naming.fit_damping`, as one value.
    "CREATE TABLE damping (directions BLOB NOT NULL)",
)
# The settings that version 2 has in addition, with the values that an index of version 1 gets.
SETTINGS_OF_VERSION_2 = {"revision": 0, "calibration": None, "uncalibrated": 0}


@dataclass(kw_only=True)
class FolderSettings(Settings):
    """The contents of the table `settings`. Here `model` is also the name of the model's folder.

    Attributes:
        home: Where the index was when its paths were written. It shows whether the index has moved.
        last_row: The newest row. A row number is never used twice, so a removed row that is still
            in the snapshot cannot be mistaken for a new image.
        changes: How many rows were added or removed since the snapshot was written.
        snapshot: The fields of the snapshot's `SnapshotInfo`, or None if there is no snapshot.
        revision: The number of commits.
    """

    home: str
    last_row: int = 0
    changes: int = 0
    snapshot: dict[str, Any] | None = None
    revision: int = 0
    format_version: int = FORMAT_VERSION
