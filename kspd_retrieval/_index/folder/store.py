"""The `Store` for an index in a folder. One process writes at a time, and readers never wait.

A writer never overwrites a file. A new file gets a new name, and becomes part of the index only when the transaction
that names it is committed. So a change is all or nothing, and a killed writer leaves at most some unused files.
"""

import os
import sqlite3
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout

from ..._console import say, warn
from ..._data import COPIES
from ..._distributed import Processes
from ..._errors import KSPDError
from ..._files import BOX_MARK, PARTIAL, atomically, delete, require_unused, write_text
from ..._models import CATALOGUE
from ..._recognition import ClassSums
from ..._sqlite import CannotWriteError, begin_reading, begin_writing, explained, signature_of
from ..records import Filter, Record
from ..store import BATCH, DisturbedError, Hits, Key, Kind, Page, Settings, State, Store, batches
from .database import FORMAT_VERSION, LIVE, Database, create_database, is_there, read_settings
from .faiss_index import choose, empty_index, fewest_images
from .migration import migrate
from .searcher import Searcher
from .snapshot import load_snapshot, write_snapshot

WRITE_LOCK = "write.lock"
PATIENCE = 60  # The seconds for which a writer waits for another.
_SNAPSHOT_LOCK = "snapshot.lock"
_DRAFT = ".draft"
_REQUEST = "request.txt"  # In a draft, it says what the draft is for.
# A new snapshot is due when the changes since the last one pass both this number and this share of the index.
_CHANGES_AT_LEAST = 2048
_CHANGED_SHARE = 0.05
_HASH = "[0-9a-f]" * 32
_REPLACEABLE = (f"snapshot-{_HASH}*", f"rows-{_HASH}", f"model-{_HASH}", f".*{PARTIAL}")


@contextmanager
def locked(file: Path, patience: float) -> Iterator[None]:
    """Hold a lock of the index, after waiting up to `patience` seconds. If the process dies, the system releases it."""
    lock = FileLock(file)
    try:
        try:
            lock.acquire(timeout=min(patience, 1))
        except Timeout:
            if patience > 1:
                say(f"Waiting for another writer of {file.parent}.")
            lock.acquire(timeout=max(0, patience - 1))
        yield
    except Timeout:
        raise KSPDError(f"The index {file.parent} is busy: another process is changing it. Try again later.") from None
    except OSError as error:
        raise CannotWriteError(file.parent, error) from error
    finally:
        lock.release()


class FolderStore(Store):
    """`device` is where FAISS searches. `home` is where the folder will be, if it is a draft."""

    folder: Path
    format_version = FORMAT_VERSION

    def __init__(self, folder: Path, device: str | None = None, home: Path | None = None) -> None:
        super().__init__()
        self.name, self.folder, self._device, self._home = str(folder), folder, device, home or folder
        self._file = folder / CATALOGUE
        self._lock = threading.RLock()
        self._searcher: Searcher | None = None
        self._stand_in: tuple[tempfile.TemporaryDirectory[str], object] | None = None

    @property
    def _database(self) -> Database:
        return self._thread.database

    def exists(self) -> bool:
        return self._file.is_file()

    def close(self) -> None:
        self._searcher = self._stand_in = None

    def _require_index(self) -> None:
        if not self.exists():
            raise KSPDError(f"{self.folder} is not an index: it has no {CATALOGUE}. Make one with `kspd index build`.")

    @contextmanager
    def _inside(self, database: Database, is_writing: bool) -> Iterator[None]:
        settings = database.settings
        self._thread.state = State(
            Settings(settings["model"], settings["dim"], settings["preset"]), _revision(settings)
        )
        self._thread.database, self._thread.is_writing = database, is_writing
        try:
            yield
        finally:
            del self._thread.database

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._require_index()
        with explained(self.folder):
            file = self._readable_file()
            connection, signature = begin_reading(file)
            try:
                settings = read_settings(connection, self.folder)
                if settings["format_version"] < FORMAT_VERSION:
                    connection.close()
                    self._migrate_to_read()
                    raise DisturbedError
                with self._inside(Database(connection, settings, self._home), False), self._needing_files(settings):
                    yield
            finally:
                connection.close()
                if signature is not None and signature != signature_of(file):
                    self._searcher = None
                    raise DisturbedError

    @contextmanager
    def _needing_files(self, settings: dict[str, Any]) -> Iterator[None]:
        """A writer deletes the snapshot and the model that it replaces, even if an older transaction needs them."""
        try:
            yield
        except (FileNotFoundError, KSPDError) as error:
            with closing(begin_reading(self._readable_file())[0]) as connection:
                if _files_of(read_settings(connection, self.folder)) != _files_of(settings):
                    raise DisturbedError from None
            if isinstance(error, KSPDError):
                raise
            raise KSPDError(
                f"The index lacks {error.filename or error}. Restore it, or run "
                "`kspd index rebuild`, with --model if the model is what is missing."
            ) from None

    def _readable_file(self) -> Path:
        if (stand_in := self._stand_in) and stand_in[1] == signature_of(self._file):
            return Path(stand_in[0].name, CATALOGUE)
        return self._file

    def _migrate_to_read(self) -> None:
        """Migrate the index, or where nothing can be written, a temporary copy of its database."""
        with self._lock:
            try:
                with self.writing():
                    pass
            except CannotWriteError:
                warn(
                    f"{self.folder} has an earlier format and cannot be written, so it is converted each time it opens."
                )
                folder, signature = tempfile.TemporaryDirectory(), signature_of(self._file)
                file = Path(folder.name, CATALOGUE)
                with closing(begin_reading(self._file)[0]) as original, closing(sqlite3.connect(file)) as copy:
                    original.backup(copy)
                with FolderStore(Path(folder.name), home=self.folder).writing():
                    pass
                self._stand_in = folder, signature

    @contextmanager
    def writing(self, patience: float | None = None) -> Iterator[None]:
        self._require_index()
        with (
            locked(self.folder / WRITE_LOCK, PATIENCE if patience is None else patience),
            explained(self.folder, writing=True),
        ):
            self._migrate()
            with closing(begin_writing(self._file)) as connection:
                database = Database(connection, read_settings(connection, self.folder), self._home)
                try:
                    with self._inside(database, is_writing=True):
                        yield
                    if connection.in_transaction and connection.total_changes:
                        database.commit()
                except Exception:
                    self._delete_pictures(database, written=True)
                    raise
                self._delete_pictures(database, written=False)

    def _migrate(self) -> None:
        with closing(begin_writing(self._file)) as connection:
            settings = read_settings(connection, self.folder)
            if settings["format_version"] == FORMAT_VERSION:
                return
            say(f"Migrating {self._home} to format version {FORMAT_VERSION}, which earlier releases cannot open.")
            database = migrate(connection, settings, self._home)
            if self._can_have_snapshot(database):
                self._adopt(database, write_snapshot(database, self.folder))
            database.commit()
            self._sweep(database.settings)

    @staticmethod
    def _delete_pictures(database: Database, written: bool) -> None:
        for file, was_written in database.pictures.items():
            if was_written == written:
                with suppress(OSError):  # Windows cannot delete a file that a reader has open.
                    file.unlink()

    def require_preset(self, preset: str, count: int, dim: int) -> None:
        empty_index(preset, max(1, count), dim)

    @contextmanager
    def drafting(self, request: str) -> Iterator[Self]:
        place = self.folder.resolve()
        if self.exists():  # The draft brings the next snapshot, so no other is written meanwhile.
            folder, lock, patience = self.folder / _DRAFT, self.folder / _SNAPSHOT_LOCK, PATIENCE
        elif place.is_mount():
            raise KSPDError(f"{self.folder} is a mount point, which a new index cannot replace. Name a folder in it.")
        else:  # The lock lies beside the draft, since Windows cannot rename a folder that has an open file.
            require_unused(self.folder)
            folder = place.with_name(f".{place.name}.building")
            lock, patience = folder.with_name(f"{folder.name}.lock"), 0
        draft = type(self)(folder, "cpu", self._home)
        try:
            with locked(lock, patience), explained(self.folder, writing=True):
                if not (folder / _REQUEST).is_file() or (folder / _REQUEST).read_text("utf-8") != request:
                    draft.discard()
                    write_text(folder / _REQUEST, request)
                yield draft
        finally:
            if not patience and not folder.exists():
                with suppress(OSError):
                    lock.unlink()

    def create(self, settings: Settings) -> None:
        if self.exists():
            with self.writing():
                database = self._database
                if (database.settings["model"], database.settings["dim"]) == (settings.model, settings.dim):
                    database.settings |= {"preset": settings.preset, "snapshot": None}
                    database.sql.execute("REPLACE INTO changes SELECT row, 1 FROM records")
                    database.commit()
                    return
        with atomically(self._file) as partial:
            create_database(partial, asdict(settings), self._home)

    def discard(self) -> None:
        delete(self.folder / _REQUEST)  # First, so that a kill cannot leave it beside half of a draft.
        delete(self.folder)

    def publish(self, draft: Self, replacing: State | None = None) -> None:
        draft.close()
        if replacing is None:
            require_unused(self.folder)
            place = self.folder.resolve()
            if place.is_dir():
                place.rmdir()
            draft.folder.rename(place)
            delete(self.folder / _REQUEST)
            return

        own = self._database  # The caller has the write lock, so the index is still in the state `replacing`.
        with closing(begin_writing(draft._file)) as connection:
            database = Database(connection, read_settings(connection, draft.folder), self._home)
            delete(draft.folder / _REQUEST)  # Its files are about to leave.
            for pattern in (*_REPLACEABLE, f"{COPIES}/*"):
                for path in list(draft.folder.glob(pattern)):
                    target = self.folder / path.relative_to(draft.folder)
                    if path.is_dir():  # A model of the same name is the same model, but it may be damaged.
                        self._throw_away(target)
                    target.parent.mkdir(exist_ok=True)
                    path.replace(target)
            database.settings["revision"] += own.settings["revision"]
            database.commit()
            own.sql.execute("ROLLBACK")
            connection.backup(own.sql)  # This replaces every table, in one transaction.
            self._sweep(database.settings)
            kept = {name for (name,) in connection.execute("SELECT picture FROM records WHERE picture IS NOT NULL")}
        own.pictures |= {file: False for file in (self.folder / COPIES).glob("*") if file.name not in kept}
        draft.discard()

    def _throw_away(self, path: Path) -> None:
        # It is renamed first, so that a kill cannot leave half of it under a valid name. Windows cannot do that while
        # a reader has it open, and a later sweep tries again.
        with suppress(OSError):
            delete(path.rename(self.folder / f".{path.name}{PARTIAL}"))

    def _sweep(self, settings: dict[str, Any]) -> None:
        """Delete the snapshots and models that the committed `settings` do not name, while none is being written."""
        for pattern in _REPLACEABLE:
            for path in list(self.folder.glob(pattern)):
                if path.name not in _files_of(settings):
                    self._throw_away(path)

    @staticmethod
    def _can_have_snapshot(database: Database) -> bool:
        count, preset = database.settings["count"], database.settings["preset"]
        return count >= fewest_images(preset, count, database.settings["dim"])

    def needs_optimizing(self) -> bool:
        database = self._database
        enough = max(_CHANGES_AT_LEAST, _CHANGED_SHARE * database.settings["count"])
        return database.value("SELECT COUNT(*) FROM changes") > enough and self._can_have_snapshot(database)

    @staticmethod
    def _adopt(database: Database, snapshot: dict[str, Any]) -> None:
        database.settings["snapshot"] = snapshot
        database.sql.execute("DELETE FROM changes WHERE revision <= ?", [snapshot["revision"]])

    def optimize(self) -> None:
        """Write a new snapshot, unless another process is doing so. Writers wait only while it is adopted."""
        with suppress(Timeout), FileLock(self.folder / _SNAPSHOT_LOCK, timeout=0):
            with self.reading():
                has_changed = self._database.value("SELECT EXISTS (SELECT 1 FROM changes)")
                if not has_changed or not self._database.settings["count"]:
                    return
                try:
                    snapshot = write_snapshot(self._database, self.folder)
                except OSError as error:
                    raise CannotWriteError(self._home, error) from error
            with self.writing():
                settings = self._database.settings
                self._adopt(self._database, snapshot)
            self._sweep(settings)

    def search_method(self) -> tuple[str, float]:
        settings = self._database.settings
        if snapshot := settings["snapshot"]:
            return snapshot["preset"], snapshot["tuning"]["recall"]
        return choose(settings["preset"], 0), 1.0  # Every vector is compared with the query.

    def searcher(self) -> Searcher:
        """Return the searcher of this transaction. It reuses what earlier ones have loaded."""
        settings = self._database.settings
        description = settings["snapshot"] or {"name": None, "revision": 0}
        with self._lock:
            searcher = latest = self._searcher
            if searcher is None or searcher.name != description["name"] or searcher.revision > settings["revision"]:
                snapshot = searcher.snapshot if searcher and searcher.name == description["name"] else None
                if snapshot is None and description["name"]:
                    snapshot = load_snapshot(self._readable_file().parent, description)
                    snapshot.faiss_index.copy_to(Processes.single(self._device).device)
                searcher = Searcher.of(description["name"], snapshot, description["revision"], settings["dim"])
            searcher = searcher.caught_up(self._database)
            is_overtaken = latest and latest.name == searcher.name and latest.revision > searcher.revision
            if not is_overtaken and not self._thread.is_writing:
                self._searcher = searcher
            return searcher

    def search(self, queries: np.ndarray, k: int, only: Filter, labels: int = 0) -> Hits:
        return self.searcher().search(queries, k, only, labels, self._database.homes, self.folder / COPIES)

    def count(self, generation: int | None = None) -> int:
        if generation is None:
            return self._database.settings["count"]
        return self._database.value("SELECT COUNT(*) FROM records WHERE generation = ?", generation)

    def find(self, key: Key, values: Collection[str]) -> list[Record]:
        database = self._database
        if key in ("id", "label", "digest"):
            found = database.records_among(key, values)
        else:
            spellings = {spelling for value in values for spelling in database.homes.spellings(value)}
            if key == "under":
                found = {}
                for prefix in [
                    start for path in spellings for start in (path.rstrip(os.sep) + os.sep, path + BOX_MARK)
                ]:
                    # The paths with a prefix are one range in sorted order, which SQLite's index can find.
                    start = os.fsencode(prefix)
                    found |= database.records("path >= ? AND path < ?", start, start[:-1] + bytes([start[-1] + 1]))
            else:
                found = database.records_among(key, list(map(os.fsencode, spellings)))
            if database.homes.now:
                found = _still_there(found, key, values)
        return [found[row] for row in sorted(found)]

    def page(self, after: int = -1, limit: int = BATCH, label: str | None = None, removed: bool = False) -> Page:
        condition = f"NOT {LIVE}" if removed else LIVE
        if label is None:
            found = self._database.records(f"{condition} AND row > ? ORDER BY row LIMIT ?", after, limit + 1)
        else:
            found = self._database.records(
                f"{condition} AND label IS ? AND row > ? ORDER BY row LIMIT ?", label or None, after, limit + 1
            )
        return Page(list(found.values())[:limit], list(found)[limit - 1] if len(found) > limit else None)

    def sample(self, count: int) -> list[Record]:
        rows = self._database.rows(f"SELECT row FROM records WHERE {LIVE} ORDER BY row")
        chosen = np.random.default_rng(0).permutation(rows)[:count].tolist()
        return list(map(self._database.records_among("row", chosen).__getitem__, chosen))

    def vectors(self, ids: Sequence[str]) -> np.ndarray:
        return self._database.vectors(ids)

    def put(self, records: Sequence[Record], vectors: np.ndarray | None = None) -> None:
        for start in range(0, len(records), BATCH):
            batch = slice(start, start + BATCH)
            self._database.put(records[batch], None if vectors is None else vectors[batch])

    def delete(self, ids: Collection[str]) -> None:
        for batch in batches(ids):
            self._database.delete(batch)

    def count_classes(self) -> int:
        return self._database.value("SELECT COUNT(*) FROM class_sums")

    def class_sizes(self) -> dict[str, int]:
        return dict(self._database.sql.execute("SELECT label, count FROM class_sums"))

    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        return self._database.class_sums(labels)

    def columns(self, name: str | None = None) -> set[str]:
        cells = f"FROM records, json_each(meta) WHERE {LIVE}"
        if name is None:
            return {key for (key,) in self._database.sql.execute(f"SELECT DISTINCT key {cells}")}
        return {value for (value,) in self._database.sql.execute(f"SELECT DISTINCT value {cells} AND key = ?", [name])}

    def documents(self, kind: Kind, names: Collection[str] | None = None) -> dict[str, bytes]:
        query = f"SELECT name, content FROM documents WHERE kind = '{kind}'"
        database = self._database
        return dict(database.sql.execute(query) if names is None else database.among(f"{query} AND name IN", names))

    def put_documents(self, kind: Kind, contents: Mapping[str, bytes | None]) -> None:
        for name, content in contents.items():
            if content is None:
                self._database.sql.execute("DELETE FROM documents WHERE kind = ? AND name = ?", (kind, name))
            else:
                self._database.sql.execute("REPLACE INTO documents VALUES (?, ?, ?)", (kind, name, content))

    def picture(self, name: str) -> Path:
        return self.folder / COPIES / name

    def put_pictures(self, contents: Mapping[str, bytes | None]) -> None:
        for name, content in contents.items():
            file = self.picture(name)
            if content is None:
                self._database.pictures[file] = False
            elif not file.exists():  # A name is a hash of the content.
                with atomically(file) as partial:
                    partial.write_bytes(content)
                self._database.pictures[file] = True


def _files_of(settings: dict[str, Any]) -> tuple[str, str | None]:
    return settings["model"], (settings["snapshot"] or {}).get("name")


def _revision(settings: dict[str, Any]) -> object:
    return settings["revision"], _files_of(settings)  # An index that is built anew counts its revisions again.


def _still_there(found: dict[int, Record], key: Key, values: Collection[str]) -> dict[int, Record]:
    """After a move, drop the records that were found under a former spelling, but whose files have stayed behind."""
    wanted = set(values)
    prefixes = tuple(start for value in values for start in (value.rstrip(os.sep) + os.sep, value + BOX_MARK))
    kept = {}
    for row, record in found.items():
        path = str(record.source if key == "source" else record.path)
        is_wanted = path.startswith(prefixes) if key == "under" else path in wanted
        if is_wanted or not is_there(path):
            kept[row] = record
    return kept
