"""Records each change of an index, with what it replaced, so that `undoing.py` can take it back.

A change has one document of the kind "change", and parts of the kind "undo". Both are written before what they
describe, so a writer that is killed in a store without transactions leaves nothing that cannot be undone.
"""

import io
import json
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import numpy as np

from .._console import ORIGIN
from .records import Listed, Record
from .store import Kind, Store, batches

DAYS = 30
MADE: ContextVar[dict[str, str] | None] = ContextVar("made", default=None)
"""If a caller sets a dictionary, it gets the description of each change that is made, by its id."""
AUTOMATIC = "the index itself"
_FILES_IN_A_PART = 16


@dataclass(frozen=True)
class Change:
    """One entry of the history.

    Attributes:
        model: The index's model when the change was done.
        parts: How many documents of the kind "undo" it has.
        undoes: The id of the change that it took back, if it did.
        details: What else undoing it needs.
    """

    id: str
    time: float
    origin: str
    action: str
    description: str
    model: str
    images: int = 0
    parts: int = 0
    undoes: str | None = None
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def part_names(self) -> list[str]:
        return [f"{self.id} {number}" for number in range(self.parts)]

    @property
    def has_expired(self) -> bool:
        return time.time() > self.time + DAYS * 86_400

    def summary(self, is_undone: bool = False) -> dict[str, Any]:
        when = datetime.fromtimestamp(self.time, UTC).isoformat(timespec="seconds")
        shown = {name: getattr(self, name) for name in ("origin", "action", "description", "images", "undoes")}
        return {"id": self.id, "time": when, **shown, "undone": is_undone}


@dataclass(frozen=True)
class Part:
    """Some of what a change replaced.

    Attributes:
        records: By id, each record before and after. None means that there was none.
        vectors: The former vectors of those that lost theirs.
        documents: By kind and name, the content before and after. Pictures are of the kind "picture".
    """

    records: dict[str, tuple[Record | None, Record | None]] = field(default_factory=dict)
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    documents: dict[tuple[str, str], tuple[bytes | None, bytes | None]] = field(default_factory=dict)

    def as_document(self) -> bytes:
        contents = [content for pair in self.documents.values() for content in pair]
        described = {
            "records": {id: list(map(_values_of, pair)) for id, pair in self.records.items()},
            "vectors": list(self.vectors),
            "documents": list(self.documents),
            "sizes": [None if content is None else len(content) for content in contents],
        }
        np.savez(
            file := io.BytesIO(),
            json=np.frombuffer(json.dumps(described, default=dict).encode(), np.uint8),
            vectors=np.array(list(self.vectors.values()), "<f4"),
            contents=np.frombuffer(b"".join(filter(None, contents)), np.uint8),
        )
        return file.getvalue()

    @classmethod
    def parse(cls, document: bytes) -> Self:
        with np.load(io.BytesIO(document)) as stored:
            described, vectors, stream = (
                json.loads(bytes(stored["json"])),
                stored["vectors"],
                io.BytesIO(stored["contents"]),
            )
        contents = [None if size is None else stream.read(size) for size in described["sizes"]]
        return cls(
            {id: (_record_of(before), _record_of(after)) for id, (before, after) in described["records"].items()},
            dict(zip(described["vectors"], vectors, strict=True)),
            dict(zip(map(tuple, described["documents"]), zip(contents[::2], contents[1::2], strict=True), strict=True)),
        )

    @classmethod
    def whole(cls, store: Store, change: Change) -> Self:
        """Join a change's parts. Where it wrote one thing twice, the first before and the last after count."""
        whole, stored = cls(), store.documents("undo", change.part_names)
        for part in (cls.parse(stored.pop(name)) for name in change.part_names if name in stored):
            for id, (before, after) in part.records.items():
                whole.records[id] = whole.records.get(id, (before,))[0], after
            for key, (first, last) in part.documents.items():
                whole.documents[key] = whole.documents.get(key, (first,))[0], last
            whole.vectors.update({id: vector for id, vector in part.vectors.items() if id not in whole.vectors})
        return whole

    def of_kind(self, kind: str) -> dict[str, tuple[bytes | None, bytes | None]]:
        return {name: pair for (own, name), pair in self.documents.items() if own == kind}


def _values_of(record: Record | None) -> list[Any] | None:
    return [getattr(record, each.name) for each in fields(Record)] if record else None


def _record_of(values: list[Any] | None) -> Record | None:
    if values is None:
        return None
    record = Record(*values)
    return replace(record, listed=record.listed and Listed(*record.listed))


class Journal:
    """Makes one change, inside a `writing` block of `store`. Its methods are those of a store, and record first."""

    def __init__(self, store: Store, action: str, description: str = "", undoes: str | None = None) -> None:
        self.store, self._touched = store, set[str]()
        model = store.state.settings.model
        self.change = Change(uuid.uuid4().hex[:8], time.time(), ORIGIN.get(), action, description, model, undoes=undoes)

    def describe(self, description: str, **details: Any) -> None:
        """Call it before the first write."""
        self.change = replace(self.change, description=description, details=details)

    def log(self, part: Part | None = None) -> None:
        change = self.change = replace(self.change, parts=self.change.parts + bool(part), images=len(self._touched))
        self.store.put_documents("change", {change.id: json.dumps(asdict(change)).encode()})
        if (made := MADE.get()) is not None:
            made[change.id] = change.description
        if part:
            self.store.put_documents("undo", {change.part_names[-1]: part.as_document()})

    def _log_records(self, after: Mapping[str, Record | None], replaces_vectors: bool) -> None:
        for ids in batches(after):
            before = {record.id: record for record in self.store.find("id", ids)}
            losing = [id for id, old in before.items() if not old.removed and (replaces_vectors or _is_gone(after[id]))]
            vectors = dict(zip(losing, self.store.vectors(losing) if losing else (), strict=True))
            self._touched.update(ids)
            self.log(Part({id: (before.get(id), after[id]) for id in ids}, vectors))

    def put(self, records: Sequence[Record], vectors: np.ndarray | None = None) -> None:
        self._log_records({record.id: record for record in records}, vectors is not None)
        self.store.put(records, vectors)

    def delete(self, ids: Collection[str]) -> None:
        self._log_records(dict.fromkeys(ids), True)
        self.store.delete(ids)

    def put_documents(self, kind: Kind, contents: Mapping[str, bytes | None]) -> None:
        before = self.store.documents(kind, contents) if contents else {}
        if changed := {name: content for name, content in contents.items() if content != before.get(name)}:
            self.log(Part(documents={(kind, name): (before.get(name), content) for name, content in changed.items()}))
            self.store.put_documents(kind, changed)

    def remember(self, kind: Kind, names: Collection[str]) -> None:
        """Keep these documents, which the caller is about to replace."""
        for batch in batches(names, _FILES_IN_A_PART):
            stored = self.store.documents(kind, batch)
            self.log(Part(documents={(kind, name): (stored.get(name), None) for name in batch}))

    def put_pictures(self, contents: Mapping[str, bytes | None]) -> None:
        for names in batches([name for name, content in contents.items() if content is None], _FILES_IN_A_PART):
            self.log(
                Part(documents={("picture", name): (content, None) for name, content in pictures(self.store, names)})
            )
        self.store.put_pictures(contents)


def _is_gone(record: Record | None) -> bool:
    return record is None or record.removed is not None


def pictures(store: Store, names: Collection[str]) -> Iterator[tuple[str, bytes]]:
    """Yield the contents of those pictures that exist."""
    for name in names:
        with suppress(FileNotFoundError):
            picture = store.picture(name)
            yield name, picture.read_bytes() if isinstance(picture, Path) else picture


def _stored_changes(store: Store) -> list[Change]:
    changes = (Change(**json.loads(document)) for document in store.documents("change").values())
    return sorted(changes, key=lambda change: -change.time)


def history_of(store: Store) -> list[tuple[Change, bool]]:
    """Return the changes that have not expired, the newest first, each with whether it is undone."""
    undone, listed = set[str | None](), []
    for change in _stored_changes(store):
        if change.id not in undone:
            undone.add(change.undoes)
        if not change.has_expired:
            listed.append((change, change.id in undone))
    return listed


def _delete(store: Store, changes: Sequence[Change]) -> None:
    store.put_documents("undo", {name: None for change in changes for name in change.part_names})
    store.put_documents("change", {change.id: None for change in changes})


def expire(store: Store, everything: bool = False) -> int:
    """Delete the changes that are too old to undo, or all. Call it outside any block."""
    if due := [change for change in store.read(_stored_changes, store) if everything or change.has_expired]:
        with store.writing(None if everything else 0):  # A reader must not wait for this.
            _delete(store, due)
    return len(due)


def mirror_history(store: Store, draft: Store) -> None:
    wanted, had = [change for change, _ in history_of(store)], {change.id: change for change in _stored_changes(draft)}
    _delete(draft, [had[id] for id in had.keys() - {change.id for change in wanted}])
    lacking = [change for change in wanted if had.get(change.id) != change]
    for names in batches([name for change in lacking for name in change.part_names], _FILES_IN_A_PART):
        draft.put_documents("undo", store.documents("undo", names))
    draft.put_documents("change", {change.id: json.dumps(asdict(change)).encode() for change in lacking})
