"""An index's contents in Milvus, for one reading or one change."""

import base64
import json
import os
import uuid
from collections.abc import Collection as Many
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..._data import COPIES
from ..._errors import KSPDError, require_format
from ..catalogue import Catalogue, Entry, Item, Key, Settings
from ..class_sums import ClassSums
from .class_records import ClassRecords, random_part
from .collection import Collection
from .images import Images, as_picture
from .layout import (
    FACTS,
    FORMAT_VERSION,
    IMAGES,
    ITEM_FIELDS,
    Record,
    column_tag,
    fact_record,
    fact_row,
    has_tag,
    item_of,
    tag,
)

ANY_IMAGE = "row >= 0"
_IMAGES_FOR_VALUES = 2000

Facts = dict[str, Any]
"""The details of the records "settings", "calibration" and "revision", as far as they exist."""


def read_facts(collection: Collection) -> Facts:
    rows = map(fact_row, ("settings", "calibration", "revision"))
    facts = {record["id"]: json.loads(record["details"]) for record in collection.get(FACTS, rows, ["id", "details"])}
    if "settings" in facts:
        require_format(f"The index {collection.address}", facts["settings"].get("format_version"), FORMAT_VERSION)
    return facts


class MilvusCatalogue(Catalogue):
    """Each call sees the collection as it is at that moment. Changes are sent in batches, and cannot be undone."""

    def __init__(self, collection: Collection, facts: Facts, count: int) -> None:
        stored, calibration = facts["settings"], facts.get("calibration", {})
        self.collection, self._facts = collection, facts
        self.settings = Settings(
            **{name: stored[name] for name in ("model", "dim", "preset", "format_version")},
            count=count,
            calibration=calibration.get("fields"),
            uncalibrated=facts.get("revision", {}).get("uncalibrated", 0),
        )
        self.classes = ClassRecords(collection, self.settings.dim)
        self._images = Images(collection, self.classes, self.settings.dim, self.require_claim)
        self._new_damping: np.ndarray | None = None

    def require_claim(self) -> None:
        """A build stops if another has taken its collection over, or their vectors would mix."""
        ours = self._facts["settings"]
        if not ours.get("finished") and read_facts(self.collection).get("settings") != ours:
            raise KSPDError(f"Another command has begun to build {self.collection.address}. Choose another name.")

    @property
    def revision(self) -> object:
        return self._facts.get("revision")

    def look_ahead(self, key: Key, values: Iterable[str | bytes | None]) -> None:
        if key == "path":  # With these a new batch of images begins.
            self._images.make_room()
        self._images.fetch([tag(key, value) for value in values if value is not None])

    def find(self, key: Key, value: str | bytes | None) -> Iterator[Item]:
        if value is not None:
            yield from (item for item in self._images.with_tag(tag(key, value)) if getattr(item, key) == value)

    def under(self, folder: Path) -> Iterator[Item]:
        return iter(self._images.with_tag(tag("folder", os.fsencode(folder))))

    def boxes_in(self, file: Path) -> Iterator[Item]:
        return iter(self._images.with_tag(tag("boxed", os.fsencode(file))))

    def _items(self, condition: str, limit: int) -> list[Item]:
        self._images.send()
        return list(map(item_of, self.collection.query(IMAGES, condition, ITEM_FIELDS, limit=limit)))

    def listed(self, label: str | None, after: int, limit: int) -> list[Item]:
        of_class = "" if label is None else f" and {has_tag([tag('label', label)])}"
        return self._items(f"row > {after}{of_class}", limit)

    def one_of_each(self, labels: Many[str]) -> dict[str, str]:
        ids: dict[str, str] = {}
        while missing := [tag("label", label) for label in labels if label not in ids]:
            found = self.collection.some(IMAGES, has_tag(missing), ["id", "label"], _IMAGES_FOR_VALUES)
            if not (new := {record["label"]: record["id"] for record in found if record["label"] not in ids}):
                break
            ids |= new
        return ids

    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        items = map(item_of, self.collection.get(IMAGES, rows[rows >= 0].tolist(), ITEM_FIELDS))
        return {item.row: (item.id, str(item.file), item.label, item.columns) for item in items}

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records = sorted(self._images.records(set(rows.tolist()), ["vector"]), key=lambda record: record["row"])
        vectors = np.array([record["vector"] for record in records], np.float32).reshape(-1, self.settings.dim)
        return np.array([record["row"] for record in records], np.int64), vectors

    def vectors_in_order(self, rows: np.ndarray) -> np.ndarray:
        ascending, vectors = self.vectors(rows)
        if not np.isin(rows, ascending).all():
            raise KSPDError(f"Images were removed from {self.collection.address} while they were read. Try again.")
        return vectors[np.searchsorted(ascending, rows)]

    def sample(self, count: int, with_classmates: bool = False) -> np.ndarray:
        condition = random_part(ANY_IMAGE, self.settings.count, 4 * count)
        records = self.collection.query(IMAGES, condition, ["label"])
        if with_classmates:
            sizes = self.class_sizes()
            records = [record for record in records if sizes.get(record["label"], 0) > 1]
        return np.array([record["row"] for record in records[:count]], np.int64)

    def class_sizes(self) -> dict[str, int]:
        return self.classes.sizes()

    def count_classes(self) -> int:
        return len(self.classes)

    def class_sums(self, labels: Many[str] | None = None) -> ClassSums:
        return self.classes.read(labels)

    def _details_of(self, kind: str) -> list[Any]:
        records = self.collection.query(FACTS, has_tag([tag(kind)]), ["details"])
        return [json.loads(record["details"]) for record in records]

    def trained_classes(self) -> list[str]:
        return self._details_of("trained")

    def columns(self) -> list[str]:
        names = sorted(self._details_of("column"))
        return [name for name in names if self.collection.some(IMAGES, has_tag([column_tag(name)]), ["row"], 1)]

    def values_of(self, column: str) -> set[str]:
        if column == "label":
            return set(self.class_sizes())
        if column == "id":
            return {item.id for item in self._items(ANY_IMAGE, _IMAGES_FOR_VALUES)}
        items = self._items(has_tag([column_tag(column)]), _IMAGES_FOR_VALUES)
        return {item.columns[column] for item in items if column in item.columns}

    def damping(self) -> np.ndarray:
        rows = [fact_row("damping", str(i)) for i in range(self._facts.get("calibration", {}).get("directions", 0))]
        records = self.collection.get(FACTS, rows, ["vector"], self.settings.dim)
        return np.array([record["vector"] for record in records], np.float32).reshape(-1, self.settings.dim)

    def set_damping(self, directions: np.ndarray) -> None:
        self._new_damping = directions

    def _insert(self, item: Item, vector: np.ndarray, picture: str) -> None:
        self._images.put(item, vector, picture)
        self.settings.count += 1
        self.settings.uncalibrated += 1

    def insert(self, item: Item, vector: np.ndarray) -> None:
        self._insert(item, vector, "")

    def insert_copy(self, item: Item, vector: np.ndarray, content: bytes) -> None:
        path = os.fsencode(Path(COPIES, item.file))
        self._insert(item._replace(path=path, source=COPIES.encode()), vector, as_picture(content))

    def update(self, old: Item, new: Item) -> None:
        self._images.edit(old, new)
        self.settings.uncalibrated += new.label != old.label

    def delete(self, rows: Many[int]) -> None:
        removed = self._images.remove(rows)
        self.settings.count -= removed
        self.settings.uncalibrated += removed

    def is_copy(self, item: Item) -> bool:
        return item.source == COPIES.encode()

    def picture_of(self, item: Item) -> Path | bytes:
        for record in self._images.records([item.row], ["picture"]) if self.is_copy(item) else []:
            return base64.b64decode(record["picture"])
        return item.file

    def send(self) -> None:
        """Make the changes so far visible and lasting."""
        self._images.send()
        self.publish()

    def publish(self) -> None:
        """Bring the classes into line with the images that were sent, store any calibration, and tell the readers."""
        facts: list[Record] = []
        zeros, settled = np.zeros(self.settings.dim), self.classes.settle()
        if (damping := self._new_damping) is not None:
            facts += [fact_record("damping", [str(i)], None, direction) for i, direction in enumerate(damping)]
            details = {"fields": self.settings.calibration, "directions": len(damping)}
            facts.append(fact_record("calibration", [], details, zeros))
        if facts or settled or self._images.has_sent:
            revision = {"token": uuid.uuid4().hex, "uncalibrated": self.settings.uncalibrated}
            self.collection.upsert(FACTS, [*facts, fact_record("revision", [], revision, zeros)])
        self._new_damping, self._images.has_sent = None, False
