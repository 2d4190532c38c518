"""The `Store` for an index in Milvus. It has no lock and no transaction, so many may write at once."""

import base64
import json
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np

from ..._console import say
from ..._errors import KSPDError, RequestError, require_choice, require_format
from ..._recognition import ClassSums
from ..records import Filter, Record, column_tag, label_tag, tag
from ..store import BATCH, DisturbedError, Hits, Key, Page, Settings, State, Store, batches
from . import schema
from .class_means import ClassMeans
from .client import MAX_K, Client, MissingError, Partition, ReleasedError
from .migration import migrate
from .schema import FORMAT_VERSION, PARTITIONS, RECORD_FIELDS, Entity, Hit, fact_row, has_tag, record_of, rows_of

SECONDS_TO_RENAME = 20  # A rebuild that has left an index without its name for this long was killed.
_DEPTH_FOR_LABELS = 64
_VECTOR_INDEXES: dict[str, dict[str, Any]] = {
    "auto": {"index_type": "AUTOINDEX"},
    "exact": {"index_type": "FLAT"},
    "hnsw": {"index_type": "HNSW", "params": {"M": 32, "efConstruction": 200}},
}


class _Parts(NamedTuple):
    images: Partition
    facts: Partition
    both: Partition
    classes: ClassMeans


class MilvusStore(Store):
    """`draft_partitions` is given for a draft, and names the partitions that `create` makes."""

    format_version = FORMAT_VERSION

    def __init__(self, address: str, draft_partitions: list[str] | None = None) -> None:
        super().__init__()
        self._client, self._draft_partitions = Client(address), draft_partitions
        self.name = self._client.address
        self._prefix = f"{self._client.name[:200]}_kspd{tag('name', self._client.name):x}_"  # Of its other collections.
        self._retired = f"{self._prefix}old"

    def close(self) -> None:
        self._client.close()

    @property
    def _parts(self) -> _Parts:
        return self._thread.parts

    def _stored_state(self) -> dict[str, Any]:
        """Read the facts "settings" and "revision". A collection that was left unfinished has neither."""
        condition = f"row in {[fact_row('settings'), fact_row('revision')]}"
        found = self._client.read("query", [], condition, ["id", "details"])
        facts = {entity["id"]: json.loads(entity["details"]) for entity in found}
        if settings := facts.get("settings"):
            require_format(f"The index {self.name}", settings.get("format_version"), FORMAT_VERSION)
        return facts if settings and (settings["format_version"] > 1 or settings.get("finished")) else {}

    def _is_named(self) -> bool:
        """Return whether the collection exists. If a rebuild has taken its name away, wait, and then give it back."""
        deadline = time.monotonic() + SECONDS_TO_RENAME
        while self._client.name not in (names := self._client.collections()) and self._retired in names:
            if time.monotonic() > deadline:
                self._client.rename(self._retired, self._client.name)
            time.sleep(0.1)
        return self._client.name in names

    def exists(self) -> bool:
        with suppress(*([KSPDError] if self._draft_partitions else [])):  # A draft may have been killed half made.
            return self._is_named() and bool(self._stored_state())
        return False

    def _begin(self) -> None:
        try:
            facts = self._stored_state()
        except (MissingError, ReleasedError):
            self._is_named()
            facts = self._stored_state()
        if not facts:
            raise KSPDError(f"{self.name} is not finished. If its build or copy has stopped, run that command again.")
        stored = facts["settings"]
        names, dim = stored.get("partitions", PARTITIONS), stored["dim"]
        images = Partition(self._client, names[:1], schema.IMAGE_ROWS, dim)
        others = Partition(self._client, names[1:], schema.FACT_ROWS, dim)
        both = Partition(self._client, names, range(others.rows.start, images.rows.stop), dim)
        self._thread.parts = _Parts(images, others, both, ClassMeans(images, others))
        self._thread.state = State(Settings(stored["model"], dim, stored["preset"]), facts.get("revision"))
        if stored["format_version"] == 1:
            say(f"Migrating {self.name} to format version {FORMAT_VERSION}, which earlier releases cannot open.")
            migrate(self, self._parts.classes)
            self._begin()

    def _require_same_collection(self) -> None:
        """A rebuilt collection has partitions of its own, so that no call for the old one works on it."""
        names = self._parts.both.names
        with suppress(KSPDError):
            self._begin()
        if names != self._parts.both.names:
            raise DisturbedError

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        except KSPDError as error:
            if isinstance(error, MissingError) and error.address == self.name:  # The block may read a draft too.
                self._begin()  # This raises, unless a rebuild has given the name back, or to another collection.
                raise DisturbedError from None
            if error.__cause__:
                self._require_same_collection()
            raise

    @contextmanager
    def writing(self, patience: float | None = None) -> Iterator[None]:
        self._begin()
        self._thread.has_changed_images = False
        yield
        if self._thread.has_changed_images and not self._draft_partitions:  # A draft's classes wait for `optimize`.
            self._parts.classes.refresh()
        self._stored_state()  # As the first read after a write, this waits until every reader can see the change.

    def count(self, generation: int | None = None) -> int:
        if generation is None:
            return self._parts.images.count()
        return self._parts.both.count(has_tag([tag("generation", str(generation))]))

    def count_classes(self) -> int:
        return self._parts.classes.count()

    def class_sizes(self) -> dict[str, int]:
        return self._parts.classes.sizes()

    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        return self._parts.classes.sums(labels)

    def _entities(self, ids: Collection[str], fields: list[str]) -> dict[str, Entity]:
        """Return each id's entity. If a writer was killed between the two halves of a removal, the image stays."""
        rows = {id: rows_of(id) for id in ids}
        found, entities = self._parts.both.get(chain(*rows.values()), ["id", *fields]), {}
        for id, (row, removed_row) in rows.items():
            if entity := found.get(row) or found.get(removed_row):
                if entity["id"] != id:
                    raise RequestError(f"The ids {id!r} and {entity['id']!r} have one hash in Milvus. Change one.")
                entities[id] = entity
        return entities

    def find(self, key: Key, values: Collection[str]) -> list[Record]:
        if key == "id":
            found = list(self._entities(values, ["label", "details"]).values())
        else:
            tags = batches([each for value in values for each in schema.tags_for(key, value)])
            found = [entity for batch in tags for entity in self._parts.both.scan(has_tag(batch), RECORD_FIELDS)]
        found.sort(key=lambda entity: entity["row"])
        return list({entity["id"]: record_of(entity) for entity in found}.values())

    def page(self, after: int = -1, limit: int = BATCH, label: str | None = None, removed: bool = False) -> Page:
        partition = self._parts.facts if removed else self._parts.images
        conditions = [has_tag([tag("removed")])] if removed else []
        if label is not None:
            conditions.append(has_tag([label_tag(label)]) if label else 'label == ""')
        first, rest = partition.rows.start, replace(partition, rows=partition.rows[after + 1 :])
        found = (
            list(islice(rest.scan(" and ".join(conditions), RECORD_FIELDS, 2 * limit), limit + 1)) if rest.rows else []
        )
        following = found[limit - 1]["row"] - first if len(found) > limit else None
        return Page(list(map(record_of, found[:limit])), following)

    def sample(self, count: int) -> list[Record]:
        return list(map(record_of, islice(self._parts.images.scan("", RECORD_FIELDS), count)))  # Rows are hashes.

    def vectors(self, ids: Sequence[str]) -> np.ndarray:
        entities = self._entities(ids, ["vector"])
        if len(entities) < len(set(ids)):
            raise KSPDError(f"Images were removed from {self.name} while they were read. Try again.")
        return self._parts.images.vectors_in(map(entities.__getitem__, ids))

    def put(self, records: Sequence[Record], vectors: np.ndarray | None = None) -> None:
        ids = [record.id for record in records]
        self._replace(ids, list(map(schema.entity_of, records, self.vectors(ids) if vectors is None else vectors)))
        columns = {name for record in records for name in record.meta}
        self._parts.facts.upsert([schema.fact("column", [name], name, self.state.settings.dim) for name in columns])

    def delete(self, ids: Collection[str]) -> None:
        self._replace(ids, [])

    def _replace(self, ids: Collection[str], new: list[Entity]) -> None:
        if not ids:
            return
        images, facts, _, classes = self._parts
        self._thread.has_changed_images = True
        old = self._entities(ids, ["label"]).values()
        classes.mark_stale(entity["label"] for entity in [*old, *new])
        for partition in (images, facts):
            partition.upsert([entity for entity in new if entity["row"] in partition.rows])
        gone = {row for entity in old for row in rows_of(entity["id"])} - {entity["row"] for entity in new}
        for partition in (images, facts):
            partition.delete(gone)

    def search(self, queries: np.ndarray, k: int, only: Filter, labels: int = 0) -> Hits:
        if max(k, labels) > MAX_K and self.count() > MAX_K:
            raise RequestError(f"Milvus gives a query {MAX_K:,} matches at most. Ask for fewer.")
        conditions = list(map(has_tag, only.tags()))
        depth = min(MAX_K, max(k, labels, _DEPTH_FOR_LABELS if labels else 0))
        found = self._nearest(queries, conditions, depth)
        if len(queries) and not any(found):  # Milvus Lite finds nothing in a partition that has gone, with no error.
            self._require_same_collection()

        best_of_labels = []
        for query, hits in zip(queries, found if labels else [], strict=False):
            best: dict[int, Hit] = {}
            while True:  # Not every Milvus can group by a field, and one that cannot says nothing.
                for score, entity in hits:
                    group = label_tag(entity["label"]) if entity["label"] else tag("id", entity["id"])
                    best.setdefault(group, (score, entity))
                if len(best) >= labels or len(hits) < depth:
                    break
                (hits,) = self._nearest(query[None], [*conditions, f"not {has_tag(best)}"], depth)
            best_of_labels.append(sorted(best.values(), key=lambda hit: -hit[0]))
        is_exact = self.state.settings.preset == "exact"
        return Hits(schema.found_of(found, k), schema.found_of(best_of_labels, labels), is_exact)

    def _nearest(self, queries: np.ndarray, conditions: list[str], k: int) -> list[list[Hit]]:
        """Ask Milvus. Its graph can miss the few images that pass a filter, and those are then compared here."""
        images, condition = self._parts.images, " and ".join(conditions)
        found = images.search(queries, condition, k)
        short = [i for i, hits in enumerate(found) if len(hits) < k]
        if short and condition and self.state.settings.preset != "exact":
            passing = list(islice(images.scan(condition, [*RECORD_FIELDS, "vector"]), MAX_K))
            for i, scores in zip(short, queries[short] @ images.vectors_in(passing).T, strict=True):
                found[i] = [(scores[position], passing[position]) for position in np.argsort(-scores)[:k]]
        return found

    def columns(self, name: str | None = None) -> set[str]:
        images, facts, _, _ = self._parts
        if name is None:  # A column's fact outlives the images that had the column.
            names = [json.loads(entity["details"]) for entity in facts.scan(has_tag([tag("column")]), ["details"])]
            return {name for name in names if images.count(has_tag([column_tag(name)]))}
        records = map(record_of, islice(images.scan(has_tag([column_tag(name)]), RECORD_FIELDS), BATCH))
        return {record.meta[name] for record in records if name in record.meta}

    def _heads(self, kind: str, names: Collection[str] | None, fields: list[str]) -> list[Entity]:
        if names is None:
            return list(self._parts.facts.scan(has_tag([tag("document", kind)]), fields))
        return list(self._parts.facts.get((fact_row("document", kind, name) for name in names), fields).values())

    def documents(self, kind: str, names: Collection[str] | None = None) -> dict[str, bytes]:
        contents = {}
        for head in self._heads(kind, names, ["details", "picture"]):
            name, rows = json.loads(head["details"])["name"], schema.part_rows(kind, head)
            parts = self._parts.facts.get(rows, ["picture"])
            if len(parts) < len(rows):
                if head["details"] in [latest["details"] for latest in self._heads(kind, [name], ["details"])]:
                    raise KSPDError(f"{self.name} is damaged: a part of {name} is missing. Restore it from a copy.")
                return self.documents(kind, names)  # A writer has replaced it meanwhile.
            contents[name] = b"".join(
                base64.b64decode(part["picture"]) for part in [head, *map(parts.__getitem__, rows)]
            )
        return contents

    def put_documents(self, kind: str, contents: Mapping[str, bytes | None]) -> None:
        if not contents:
            return
        facts, kept = self._parts.facts, {name: content for name, content in contents.items() if content is not None}
        old = {
            row
            for head in self._heads(kind, contents, ["details"])
            for row in (head["row"], *schema.part_rows(kind, head))
        }
        new = [schema.document_parts(kind, name, content, facts.dim) for name, content in kept.items()]
        facts.upsert([part for _, *parts in new for part in parts])
        facts.upsert([*(head for head, *_ in new), schema.revision_fact(facts.dim)])
        facts.delete(old - {part["row"] for parts in new for part in parts})

    def picture(self, name: str) -> bytes:
        return self.documents("picture", [name]).get(name, b"")

    def put_pictures(self, contents: Mapping[str, bytes | None]) -> None:
        self.put_documents("picture", contents)

    def require_preset(self, preset: str, count: int, dim: int) -> None:
        require_choice("preset for Milvus", preset, _VECTOR_INDEXES)
        if dim > schema.MAX_DIM:
            raise KSPDError(f"Milvus takes vectors of up to {schema.MAX_DIM:,} values. Use a smaller model.embed_dim.")

    def search_method(self) -> tuple[str, float | None]:
        return self.state.settings.preset, 1.0 if self.state.settings.preset == "exact" else None

    def needs_optimizing(self) -> bool:
        return False  # Milvus indexes and compacts by itself.

    def optimize(self) -> None:
        with self.writing():
            self._parts.classes.refresh(beside_others=not self._draft_partitions)
        self._client.flush()

    def _sibling(self, name: str, draft_partitions: list[str] | None = None) -> closing[Self]:
        return closing(type(self)(f"milvus://{self._client.server}/{name}", draft_partitions))

    def drafting(self, request: str) -> closing[Self]:
        replaced = self._stored_state()["settings"].get("partitions", PARTITIONS) if self.exists() else []
        partitions = [f"{name}_{uuid.uuid4().hex[:8]}" for name in PARTITIONS] if replaced else PARTITIONS
        return self._sibling(f"{self._prefix}{tag('request', request, *replaced):x}", partitions)

    def create(self, settings: Settings) -> None:
        if self.exists() and self.read(lambda: self.state.settings) == settings:
            return
        self.discard()
        partitions = self._draft_partitions or PARTITIONS
        self._client.create(settings.dim, partitions, _VECTOR_INDEXES[settings.preset])
        self._client.write("upsert", partitions[1], data=[schema.settings_fact(settings, partitions)])

    def discard(self) -> None:
        self._client.drop(self._client.name)

    def publish(self, draft: Self, replacing: State | None = None) -> None:
        client = self._client
        if replacing is not None:
            client.drop(self._retired)  # A rebuild that was killed at its very end leaves one.
            client.rename(client.name, self._retired)  # From here on, no write can succeed.
            with self._sibling(self._retired) as old:
                old._client.expect_writes()
                has_changed = old.read(lambda: old.state) != replacing
            if has_changed:
                client.rename(self._retired, client.name)
                raise DisturbedError
        elif self.exists():
            raise KSPDError(f"Another command has built {self.name} meanwhile. Choose another name.")
        elif self._is_named():
            self.discard()  # An earlier format built under the name itself, and this build was never finished.
        client.rename(draft._client.name, client.name)
        self._stored_state()  # This loads it.
        for name in client.collections():  # The old collection, and the drafts of builds that were never finished.
            if name.startswith(self._prefix):
                client.drop(name)
