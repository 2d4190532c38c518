"""The `Store` for an index in Milvus. It has no lock and no transaction: many may write at once, and each write stands.

The class means are a cache. A writer marks a class as stale before it changes its images, and computes it again
afterwards. A reader that meets a stale class computes it for itself, so a killed writer leaves no wrong answer.
"""

import base64
import json
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, Self

import numpy as np

from ..._console import say
from ..._data import COPIES
from ..._errors import KSPDError, RequestError, require_choice, require_format
from ..._recognition import ClassSums
from ..records import Filter, Record, column_tag, label_tag, migrated_label, tag
from ..store import BATCH, DisturbedError, Hits, Key, Page, Settings, State, Store, batches
from . import schema
from .client import MAX_K, Client
from .schema import FACT_ROWS, FORMAT_VERSION, IMAGE_ROWS, RECORD_FIELDS, Entity, Hit, fact, fact_row, has_tag, rows_of

MOST_AVERAGED = 4096  # After a change to a larger class, its mean is taken over this many of its images.
SECONDS_TO_RENAME = 20  # A rebuild that has left an index without its name for this long was killed.
_FEW_LABELS = 4
_DEPTH_FOR_LABELS = 64
_PARTITIONS = ["images", "facts"]
_VECTOR_INDEXES: dict[str, dict[str, Any]] = {
    "auto": {"index_type": "AUTOINDEX"},
    "exact": {"index_type": "FLAT"},
    "hnsw": {"index_type": "HNSW", "params": {"M": 32, "efConstruction": 200}},
}


class MilvusStore(Store):
    """`partitions` is given for a draft: it names those that `create` makes."""

    format_version = FORMAT_VERSION

    def __init__(self, address: str, partitions: list[str] | None = None) -> None:
        super().__init__()
        self._client, self._new_partitions = Client(address), partitions
        self.name = self._client.address
        self._prefix = f"{self._client.name[:200]}_kspd{tag('name', self._client.name):x}"  # Of its other collections.
        self._counted: tuple[object, int] = (None, 0)

    def close(self) -> None:
        self._client.close()

    def _facts(self) -> dict[str, Any]:
        """Read the settings and the revision. A collection that was left unfinished has no settings."""
        found = self._client.get([], [fact_row("settings"), fact_row("revision")], ["id", "details"])
        facts = {entity["id"]: json.loads(entity["details"]) for entity in found.values()}
        if "settings" in facts:
            require_format(f"The index {self.name}", facts["settings"].get("format_version"), FORMAT_VERSION)
        return facts if facts.get("settings", {}).get("finished", True) else {}

    def _is_named(self) -> bool:
        """Return whether the collection exists. If a rebuild has taken its name away, wait, and then give it back."""
        deadline = time.monotonic() + SECONDS_TO_RENAME
        while self._client.name not in (names := self._client.collections()) and f"{self._prefix}_old" in names:
            if time.monotonic() > deadline:
                self._client.rename(f"{self._prefix}_old", self._client.name)
            time.sleep(0.1)
        return self._client.name in names

    def exists(self) -> bool:
        if not self._is_named():
            return False
        try:
            return "settings" in self._facts()
        except KSPDError:
            if self._new_partitions is None:
                raise
            return False  # A draft that was killed while it was being created.

    def _begin(self) -> None:
        try:
            facts = self._facts()
        except KSPDError as error:
            if "not exist" not in str(error) and "not found" not in str(error):
                raise
            self._is_named()
            facts = self._facts()
        if not (stored := facts.get("settings")):
            raise KSPDError(f"{self.name} is not finished. If its build or copy has stopped, run that command again.")
        self._client.dim, thread = stored["dim"], self._thread
        thread.state = State(Settings(stored["model"], stored["dim"], stored["preset"]), facts.get("revision"))
        thread.partitions, thread.labels, thread.has_written = stored.get("partitions", _PARTITIONS), set(), False
        if stored["format_version"] == 1:
            self._migrate()
            self._begin()

    @property
    def _both(self) -> list[str]:
        return self._thread.partitions

    @property
    def _images(self) -> list[str]:
        return self._thread.partitions[:1]

    @property
    def _others(self) -> list[str]:
        return self._thread.partitions[1:]

    @property
    def _zeros(self) -> np.ndarray:
        return np.zeros(self.state.settings.dim, np.float32)

    def _require_same_collection(self) -> None:
        """A rebuilt collection has partitions of its own, so that no call for the old one works on it."""
        partitions = self._both
        with suppress(KSPDError):
            self._begin()
        if partitions != self._both:
            raise DisturbedError

    @contextmanager
    def reading(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        except KSPDError as error:
            if error.__cause__:
                self._require_same_collection()
            raise

    @contextmanager
    def writing(self, patience: float | None = None) -> Iterator[None]:
        self._begin()
        yield
        if self._thread.has_written:
            self._refresh_classes(repairing=self._new_partitions is None)

    def _announce(self, facts: Iterable[Entity] = ()) -> None:
        """Store facts with a new revision, which makes readers drop their caches."""
        self._thread.has_written = True
        self._client.upsert(self._others[0], [*facts, fact("revision", [], uuid.uuid4().hex, self._zeros)])

    def _refresh_classes(self, repairing: bool) -> None:
        """End a change: with `repairing`, compute the stale classes again. Then wait until readers can see it all."""
        labels = self._thread.labels | self._stale_labels() if repairing else set()
        sums = self._measure(labels)
        while True:  # Whoever stores a mean checks it afterwards, so an old one cannot stay on top of a newer one.
            self._client.delete(self._others[0], [fact_row("class", label) for label in labels - set(sums.labels)])
            means = zip(sums.labels, sums.counts.tolist(), sums.totals / sums.counts[:, None].astype("f4"), strict=True)
            self._announce(fact("class", [label], count, mean, label=label) for label, count, mean in means)
            self._facts()
            stored, sums = sums, self._measure(labels if self._new_partitions is None else set())
            if (not sums.labels and self._new_partitions) or _are_equal(stored, sums):
                return

    def _stale_labels(self) -> set[str]:
        return {entity["label"] for entity in self._all(self._others, has_tag([tag("stale")]), ["label"])}

    def _all(self, partitions: list[str], condition: str, fields: list[str], page: int = MAX_K) -> Iterator[Entity]:
        start = IMAGE_ROWS.start if partitions == self._images else FACT_ROWS.start
        stop = FACT_ROWS.stop if partitions == self._others else IMAGE_ROWS.stop
        return chain.from_iterable(self._client.scan(partitions, condition, fields, range(start, stop), page))

    def _measure(self, labels: Collection[str]) -> ClassSums:
        """Sum these classes from their images."""
        parts = [self._sum([])]
        if len(labels) > _FEW_LABELS:
            condition = has_tag(map(label_tag, labels)) if len(labels) <= BATCH else ""
            for page in self._client.scan(self._images, condition, ["label", "vector"], IMAGE_ROWS):
                parts = [
                    ClassSums.joined([*parts, self._sum([entity for entity in page if entity["label"] in labels])])
                ]
        else:
            for condition in (has_tag([label_tag(label)]) for label in labels):
                part = self._sum(list(islice(self._all(self._images, condition, ["label", "vector"]), MOST_AVERAGED)))
                if part.counts.sum() == MOST_AVERAGED:
                    count = self._client.count(self._images, condition)
                    part = ClassSums(part.labels, np.array([count]), part.totals * (count / MOST_AVERAGED))
                parts.append(part)
        return ClassSums.joined(parts)

    def _vectors_in(self, entities: Iterable[Entity]) -> np.ndarray:
        return np.array([entity["vector"] for entity in entities], np.float32).reshape(-1, self.state.settings.dim)

    def _sum(self, images: list[Entity]) -> ClassSums:
        return ClassSums.of([entity["label"] for entity in images], self._vectors_in(images))

    def _classes(self, labels: Collection[str] | None, fields: list[str]) -> tuple[list[Entity], ClassSums]:
        """Return the cached classes that are fresh, and the sums of those that are stale."""
        if labels is None:
            found = list(self._all(self._others, has_tag([tag("class"), tag("stale")]), fields))
        else:
            found = list(
                self._client.get(self._others, [fact_row("class", label) for label in labels], fields).values()
            )
        fresh = [entity for entity in found if entity["details"] != "null"]
        return fresh, self._measure({entity["label"] for entity in found if entity["details"] == "null"})

    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        fresh, stale = self._classes(labels, ["label", "details", "vector"])
        counts = np.array([int(entity["details"]) for entity in fresh], np.int64)
        return ClassSums.joined(
            [ClassSums([entity["label"] for entity in fresh], counts, self._vectors_in(fresh) * counts[:, None]), stale]
        )

    def class_sizes(self) -> dict[str, int]:
        fresh, stale = self._classes(None, ["label", "details"])
        return {entity["label"]: int(entity["details"]) for entity in fresh} | dict(
            zip(stale.labels, stale.counts.tolist(), strict=True)
        )

    def count_classes(self) -> int:
        return self._client.count(self._others, has_tag([tag("class")])) + len(
            self._measure(self._stale_labels()).labels
        )

    def count(self, generation: int | None = None) -> int:
        if generation is not None:
            return self._client.count(self._both, has_tag([tag("generation", str(generation))]))
        revision, count = self._counted
        if revision is None or revision != self.state.revision or self._thread.has_written:
            count = self._client.count(self._images, "row >= 0")  # With no condition, Milvus Lite counts all.
            self._counted = (None if self._thread.has_written else self.state.revision), count
        return count

    def _entities(self, ids: Collection[str], fields: list[str]) -> dict[str, Entity]:
        """Return each id's entity. If a writer was killed between the two halves of a removal, the image stays."""
        found = self._client.get(self._both, chain.from_iterable(map(rows_of, ids)), fields)
        entities = {id: entity for id in ids if (entity := found.get(rows_of(id)[0]) or found.get(rows_of(id)[1]))}
        for id, entity in entities.items():
            if entity["id"] != id:
                raise RequestError(
                    f"The ids {id!r} and {entity['id']!r} happen to have the same hash in Milvus. Change one."
                )
        return entities

    def find(self, key: Key, values: Collection[str]) -> list[Record]:
        if key == "id":
            found = list(self._entities(values, RECORD_FIELDS).values())
        else:
            conditions = (
                has_tag(chain(*(schema.tags_for(key, value) for value in batch))) for batch in batches(values)
            )
            found = [entity for condition in conditions for entity in self._all(self._both, condition, RECORD_FIELDS)]
        found.sort(key=lambda entity: entity["row"])
        return list({entity["id"]: schema.record_of(entity) for entity in found}.values())

    def page(self, after: int = -1, limit: int = BATCH, label: str | None = None, removed: bool = False) -> Page:
        partitions, rows = (self._others, FACT_ROWS) if removed else (self._images, IMAGE_ROWS)
        tags = [*([tag("removed")] if removed else []), *([] if label is None else [label_tag(label)])]
        condition, rest = " and ".join(has_tag([each]) for each in tags), range(rows.start + after + 1, rows.stop)
        pages = self._client.scan(partitions, condition, RECORD_FIELDS, rest, 2 * limit + 64) if rest else iter([])
        found = list(islice(chain.from_iterable(pages), limit + 1))
        return Page(
            list(map(schema.record_of, found[:limit])),
            found[limit - 1]["row"] - rows.start if len(found) > limit else None,
        )

    def sample(self, count: int) -> list[Record]:
        return list(
            map(schema.record_of, islice(self._all(self._images, "", RECORD_FIELDS), count))
        )  # Rows are hashes.

    def vectors(self, ids: Sequence[str]) -> np.ndarray:
        entities = self._entities(ids, ["id", "vector"])
        if len(entities) < len(set(ids)):
            raise KSPDError(f"Images were removed from {self.name} while they were read. Try again.")
        return self._vectors_in(map(entities.__getitem__, ids))

    def _mark_stale(self, labels: Iterable[str | None], others: Iterable[Entity] = ()) -> None:
        stale = set(filter(None, labels))
        self._thread.labels |= stale
        self._announce(
            [*others, *(fact("class", [label], None, self._zeros, label=label, tags=[tag("stale")]) for label in stale)]
        )

    def put(self, records: Sequence[Record], vectors: np.ndarray | None = None) -> None:
        if not records:
            return
        ids = [record.id for record in records]
        entities = list(map(schema.entity_of, records, self.vectors(ids) if vectors is None else vectors))
        old = self._entities(ids, ["id", "label"]).values()
        columns = (
            fact("column", [name], name, self._zeros) for name in {name for record in records for name in record.meta}
        )
        self._mark_stale((entity["label"] for entity in [*old, *entities]), columns)
        self._client.upsert(self._images[0], [entity for entity in entities if entity["row"] >= 0])
        self._client.upsert(self._others[0], [entity for entity in entities if entity["row"] < 0])
        self._delete_rows({entity["row"] for entity in old} - {entity["row"] for entity in entities})

    def _delete_rows(self, rows: set[int]) -> None:
        self._client.delete(self._images[0], [row for row in rows if row >= 0])
        self._client.delete(self._others[0], [row for row in rows if row < 0])

    def delete(self, ids: Collection[str]) -> None:
        if old := self._entities(ids, ["id", "label"]):
            self._mark_stale(entity["label"] for entity in old.values())
            self._delete_rows(set(chain.from_iterable(map(rows_of, old))))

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
        condition = " and ".join(conditions)
        found = self._client.search(self._images[0], queries, condition, k)
        short = [i for i, hits in enumerate(found) if len(hits) < k]
        if short and condition and self.state.settings.preset != "exact":
            passing = list(islice(self._all(self._images, condition, [*RECORD_FIELDS, "vector"]), MAX_K))
            for i, scores in zip(short, queries[short] @ self._vectors_in(passing).T, strict=True):
                found[i] = [(scores[position], passing[position]) for position in np.argsort(-scores)[:k]]
        return found

    def columns(self, name: str | None = None) -> set[str]:
        if name is not None:
            images = islice(self._all(self._images, has_tag([column_tag(name)]), RECORD_FIELDS), BATCH)
            return {meta[name] for meta in (schema.record_of(image).meta for image in images) if name in meta}
        names = (
            json.loads(entity["details"]) for entity in self._all(self._others, has_tag([tag("column")]), ["details"])
        )
        return {name for name in names if self._client.count(self._images, has_tag([column_tag(name)]))}

    def _heads(self, kind: str, names: Collection[str] | None, fields: list[str]) -> list[Entity]:
        if names is None:
            return list(self._all(self._others, has_tag([tag("document", kind)]), fields))
        return list(
            self._client.get(self._others, [fact_row("document", kind, name) for name in names], fields).values()
        )

    def documents(self, kind: str, names: Collection[str] | None = None) -> dict[str, bytes]:
        heads = self._heads(kind, names, ["details", "picture"])
        parts = self._client.get(
            self._others, [row for head in heads for row in schema.part_rows(kind, head)], ["picture"]
        )
        contents = {}
        for head in heads:
            if not all(row in parts for row in schema.part_rows(kind, head)):
                if head["details"] in (latest["details"] for latest in self._heads(kind, names, ["details"])):
                    raise KSPDError(
                        f"{self.name} is damaged: a part of {head['details']} is missing. Restore it from a copy."
                    )
                return self.documents(kind, names)  # A writer has replaced it meanwhile.
            texts = (part["picture"] for part in [head, *map(parts.__getitem__, schema.part_rows(kind, head))])
            contents[json.loads(head["details"])["name"]] = b"".join(map(base64.b64decode, texts))
        return contents

    def put_documents(self, kind: str, contents: Mapping[str, bytes | None]) -> None:
        if not contents:
            return
        old = [
            row
            for head in self._heads(kind, contents, ["details"])
            for row in (head["row"], *schema.part_rows(kind, head))
        ]
        new = [
            schema.document_parts(kind, name, content, self._zeros)
            for name, content in contents.items()
            if content is not None
        ]
        self._client.upsert(self._others[0], [part for parts in new for part in parts[1:]])
        self._announce(parts[0] for parts in new)
        self._client.delete(self._others[0], set(old) - {part["row"] for parts in new for part in parts})

    def picture(self, name: str) -> bytes:
        return self.documents("picture", [name]).get(name, b"")

    def put_pictures(self, contents: Mapping[str, bytes | None]) -> None:
        self.put_documents("picture", contents)

    def require_preset(self, preset: str, count: int, dim: int) -> None:
        require_choice("preset for Milvus", preset, _VECTOR_INDEXES)
        if dim > schema.MAX_DIM:
            raise KSPDError(
                f"Milvus takes vectors of up to {schema.MAX_DIM:,} values. Train with a smaller model.embed_dim."
            )

    def search_method(self) -> tuple[str, float | None]:
        return self.state.settings.preset, 1.0 if self.state.settings.preset == "exact" else None

    def needs_optimizing(self) -> bool:
        return False  # Milvus indexes and compacts by itself.

    def optimize(self) -> None:
        self._begin()
        self._refresh_classes(repairing=True)
        self._client.flush()

    @contextmanager
    def drafting(self, request: str) -> Iterator[Self]:
        partitions = [f"{name}_{uuid.uuid4().hex[:8]}" for name in _PARTITIONS] if self.exists() else _PARTITIONS
        replaced = self.read(lambda: self._both) if partitions != _PARTITIONS else []
        name = f"{self._prefix}_{tag('request', request, *replaced):x}"
        with closing(type(self)(f"milvus://{self._client.server}/{name}", partitions)) as draft:
            yield draft

    def create(self, settings: Settings) -> None:
        if self.exists() and self.read(lambda: self.state.settings) == settings:
            return
        self.discard()
        partitions = self._new_partitions or _PARTITIONS
        self._client.create(settings.dim, partitions, _VECTOR_INDEXES[settings.preset])
        self._store_settings(settings, partitions)

    def _store_settings(self, settings: Settings, partitions: list[str]) -> None:
        details = asdict(settings) | {"format_version": FORMAT_VERSION, "partitions": partitions}
        self._client.upsert(partitions[1], [fact("settings", [], details, np.zeros(settings.dim, np.float32))])

    def discard(self) -> None:
        if self._client.name in self._client.collections():
            self._client.drop(self._client.name)

    def publish(self, draft: Self, replacing: State | None = None) -> None:
        client, retired = self._client, f"{self._prefix}_old"
        if replacing is None:
            if self.exists():
                raise KSPDError(f"Another command has built {self.name} meanwhile. Choose another name.")
            self.discard()  # What is there, if anything, was left unfinished.
        else:
            client.drop(retired)  # A rebuild that was killed at its very end leaves one.
            client.rename(client.name, retired)  # From here on, no write can succeed.
            with closing(type(self)(f"milvus://{client.server}/{retired}")) as old:
                old._client.expect_writes()
                has_changed = old.read(lambda: old.state) != replacing
            if has_changed:
                client.rename(retired, client.name)
                raise DisturbedError
        client.rename(draft._client.name, client.name)
        self._facts()
        for name in client.collections():  # The old collection, and the drafts of builds that were never finished.
            if name.startswith(f"{self._prefix}_"):
                client.drop(name)

    def _migrate(self) -> None:
        """Bring a collection of format version 1 up to date, in place. Each step can be repeated."""
        say(f"Migrating {self.name} to format version {FORMAT_VERSION}, which earlier releases cannot open.")
        kinds = "calibration", "damping", "trained", "note", "class"
        facts = list(self._all(self._others, has_tag(map(tag, kinds)), [*RECORD_FIELDS, "vector"]))
        of_kind = {kind: [entity for entity in facts if entity["id"] == kind] for kind in kinds}
        documents = {"trained": json.dumps([json.loads(entity["details"]) for entity in of_kind["trained"]]).encode()}
        for entity in of_kind["calibration"]:
            stored = json.loads(entity["details"])
            rows = {fact_row("damping", str(i)) for i in range(stored["directions"])}
            documents["damping"] = self._vectors_in(
                each for each in of_kind["damping"] if each["row"] in rows
            ).tobytes()
            documents["calibration"] = json.dumps(
                {"fields": stored["fields"], "generation": 1, "count": self.count()}
            ).encode()
        self.put_documents("index", documents)

        labels = {entity["label"] for entity in [*of_kind["class"], *of_kind["note"]]}
        tags = [tag("source", COPIES), *(label_tag(label) for label in labels if migrated_label(label) != label)]
        for page in self._client.scan(self._images, has_tag(tags), [*RECORD_FIELDS, "picture"], IMAGE_ROWS):
            records = [replace(record, label=migrated_label(record.label)) for record in map(schema.record_of, page)]
            for i, entity in enumerate(page):
                if entity["picture"]:
                    name = PurePath(str(records[i].path)).name
                    self.put_pictures({name: base64.b64decode(entity["picture"])})
                    records[i] = replace(records[i], path=None, source=None, listed=None, picture=name)
            self.put(records)
        self._mark_stale(entity["label"] for entity in of_kind["note"])
        self._refresh_classes(repairing=True)
        self._store_settings(self.state.settings, _PARTITIONS)
        self._client.delete(self._others[0], [entity["row"] for entity in facts if entity["id"] != "class"])


def _are_equal(first: ClassSums, second: ClassSums) -> bool:
    is_same_size = first.labels == second.labels and np.array_equal(first.counts, second.counts)
    return is_same_size and np.allclose(first.totals, second.totals, rtol=1e-5, atol=1e-6)
