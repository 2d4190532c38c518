"""Migrates the database of an index of format version 1 or 2. The vectors stay where they are."""

import json
import os
import sqlite3
from pathlib import Path
from typing import Any

from ..._data import COPIES
from ..records import Record, migrated_label, migrated_listing
from .database import FORMAT_VERSION, TABLES, Database


def _record_of(item: tuple[Any, ...], home: str) -> Record:
    _, id, stored_path, stored_label, stored_meta, stamp, digest, stored_source = item
    path, label, meta = os.fsdecode(stored_path), migrated_label(stored_label), json.loads(stored_meta or "{}")
    source = os.fsdecode(stored_source)
    # The path of an own copy may be from before the index moved, but then so is its source.
    if Path(path).parent == Path(home, COPIES) or (Path(source).name == COPIES and stamp is None):
        return Record(id, None, label, meta, picture=Path(path).name, digest=digest)
    listed = migrated_listing(path, label, meta)
    return Record(id, path, label, meta, listed, source=source, stamp=stamp, digest=digest)


def migrate(sql: sqlite3.Connection, old: dict[str, Any], home: Path) -> Database:
    """Change the tables in the open transaction, and return it. It has no snapshot. `old` is the stored settings."""
    for statement in TABLES:
        sql.execute(statement)
    settings = {key: old[key] for key in ("model", "dim", "preset", "count")}
    settings |= {"format_version": FORMAT_VERSION, "homes": [old["home"]], "revision": 1, "snapshot": None}
    at_old_home = Database(sql, settings, Path(old["home"]))
    rows = (
        (item[0], *at_old_home.encoded(_record_of(item, old["home"]))) for item in sql.execute("SELECT * FROM items")
    )
    sql.executemany(f"INSERT INTO records VALUES ({', '.join('?' * 13)})", rows)
    sql.execute("INSERT INTO changes SELECT row, 1 FROM records")
    at_old_home.tally_all()

    if old.get("calibration"):
        calibration = {"fields": old["calibration"], "generation": 1, "count": old["count"]}
        sql.execute("INSERT INTO documents VALUES ('index', 'calibration', ?)", [json.dumps(calibration).encode()])
        sql.execute("INSERT INTO documents SELECT 'index', 'damping', directions FROM damping")
    for table in ("items", "classes", "touched", "twins", "damping"):
        sql.execute(f"DROP TABLE IF EXISTS {table}")
    sql.execute("DELETE FROM settings")
    return Database(sql, settings, home)
