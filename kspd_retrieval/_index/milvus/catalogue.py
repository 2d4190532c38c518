"""The `Catalogue` of an index in Milvus."""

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
from .class_records import ClassRecords, sampling_condition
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

ANY_IMAGE = "row >= 0"  # The condition that every image meets.
_IMAGES_FOR_VALUES = 2000  # How many images are read to see which values a column has.

Facts = dict[str, Any]
"""The `details` of the facts "settings", "calibration" and "revision". Each may be absent."""


def read_facts(collection: Collection) -> Facts:
    """Read the facts that every catalogue needs. Raises if the format is too new."""
    rows = map(fact_row, ("settings", "calibration", "revision"))
    records = collection.get(FACTS, rows, ["id", "details"])
    facts = {record["id"]: json.loads(record["details"]) for record in records}
    if "settings" in facts:
        version = facts["settings"].get("format_version")
        require_format(f"The index {collection.address}", version, FORMAT_VERSION)
    return facts


class MilvusCatalogue(Catalogue):
    """A catalogue with no transaction, so other writers' changes can appear between two calls.

    Its own changes are sent in batches, and cannot be undone once they are sent.

    Args:
        count: The number of images in the collection.
    """

    def __init__(self, collection: Collection, facts: Facts, count: int) -> None:
        self.collection = collection
        self._facts = facts
        stored = facts["settings"]
        self.settings = Settings(
            model=stored["model"],
            dim=stored["dim"],
            preset=stored["preset"],
            format_version=stored["format_version"],
            count=count,
            calibration=facts.get("calibration", {}).get("fields"),
            uncalibrated=facts.get("revision", {}).get("uncalibrated", 0),
        )
        self.classes = ClassRecords(collection, self.settings.dim)
        self._images = Images(collection, self.classes, self.settings.dim, self.require_claim)
        self._new_damping: np.ndarray | None = None

    def require_claim(self) -> None:
        """Raise if another build or copy has taken over this unfinished collection.

        Each one stores a random `claim` in the settings when it begins. Only the latest may
        continue, since the vectors of two builds would otherwise mix.
        """
        own_settings = self._facts["settings"]
        if own_settings.get("finished"):
            return
        if read_facts(self.collection).get("settings") != own_settings:
            raise KSPDError(f"Another command has begun to build {self.collection.address}. Choose another name.")

    @property
    def revision(self) -> object:
        return self._facts.get("revision")

    def look_ahead(self, key: Key, values: Iterable[str | bytes | None]) -> None:
        # Callers begin each batch of images with the paths, so the cache can be cleared here.
        if key == "path":
            self._images.make_room()
        self._images.fetch([tag(key, value) for value in values if value is not None])

    def find(self, key: Key, value: str | bytes | None) -> Iterator[Item]:
        if value is None:
            return
        for item in self._images.with_tag(tag(key, value)):
            if getattr(item, key) == value:  # Two values can have the same tag.
                yield item

    def under(self, folder: Path) -> Iterator[Item]:
        return iter(self._images.with_tag(tag("folder", os.fsencode(folder))))

    def boxes_in(self, file: Path) -> Iterator[Item]:
        return iter(self._images.with_tag(tag("boxed", os.fsencode(file))))

    def _query_items(self, condition: str, limit: int) -> list[Item]:
        self._images.send()  # This query bypasses the cache, so Milvus must have the changes.
        records = self.collection.query(IMAGES, condition, ITEM_FIELDS, limit=limit)
        return list(map(item_of, records))

    def listed(self, label: str | None, after: int, limit: int) -> list[Item]:
        condition = f"row > {after}"
        if label is not None:
            condition += " and " + has_tag([tag("label", label)])
        return self._query_items(condition, limit)

    def one_of_each(self, labels: Many[str]) -> dict[str, str]:
        # One call may return only images of the large classes, so it repeats for the missing ones.
        ids: dict[str, str] = {}
        while True:
            missing = [tag("label", label) for label in labels if label not in ids]
            if not missing:
                return ids
            condition = has_tag(missing)
            found = self.collection.some(IMAGES, condition, ["id", "label"], _IMAGES_FOR_VALUES)
            new = {record["label"]: record["id"] for record in found if record["label"] not in ids}
            if not new:
                return ids
            ids |= new

    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        items = map(item_of, self.collection.get(IMAGES, rows[rows >= 0].tolist(), ITEM_FIELDS))
        return {item.row: (item.id, str(item.file), item.label, item.columns) for item in items}

    def _vectors_of(self, records: list[Record]) -> np.ndarray:
        vectors = np.array([record["vector"] for record in records], np.float32)
        return vectors.reshape(-1, self.settings.dim)

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        records = self._images.records(set(rows.tolist()), ["vector"])
        records.sort(key=lambda record: record["row"])
        return np.array([record["row"] for record in records], np.int64), self._vectors_of(records)

    def vectors_in_order(self, rows: np.ndarray) -> np.ndarray:
        sorted_rows, vectors = self.vectors(rows)
        if not np.isin(rows, sorted_rows).all():
            raise KSPDError(f"Images were removed from {self.collection.address} while they were read. Try again.")
        return vectors[np.searchsorted(sorted_rows, rows)]

    def sample(self, count: int, with_classmates: bool = False) -> np.ndarray:
        # It reads more than it needs, since the sample's size varies and some may be dropped.
        condition = sampling_condition(ANY_IMAGE, self.settings.count, 4 * count)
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
        """Return the `details` of every fact of this kind."""
        records = self.collection.query(FACTS, has_tag([tag(kind)]), ["details"])
        return [json.loads(record["details"]) for record in records]

    def trained_classes(self) -> list[str]:
        return self._details_of("trained")

    def columns(self) -> list[str]:
        # A column's fact is never deleted, so this checks that some image still has the column.
        in_use = []
        for name in sorted(self._details_of("column")):
            if self.collection.some(IMAGES, has_tag([column_tag(name)]), ["row"], limit=1):
                in_use.append(name)
        return in_use

    def values_of(self, column: str) -> set[str]:
        if column == "label":
            return set(self.class_sizes())
        if column == "id":
            return {item.id for item in self._query_items(ANY_IMAGE, _IMAGES_FOR_VALUES)}
        items = self._query_items(has_tag([column_tag(column)]), _IMAGES_FOR_VALUES)
        return {item.columns[column] for item in items if column in item.columns}

    def damping(self) -> np.ndarray:
        # Each direction is a fact of its own. Their order does not matter.
        count = self._facts.get("calibration", {}).get("directions", 0)
        rows = [fact_row("damping", str(i)) for i in range(count)]
        return self._vectors_of(self.collection.get(FACTS, rows, ["vector"], self.settings.dim))

    def set_damping(self, directions: np.ndarray) -> None:
        """`publish` stores the directions, together with `settings.calibration`."""
        self._new_damping = directions

    def _insert(self, item: Item, vector: np.ndarray, picture: str) -> None:
        self._images.put(item, vector, picture)
        self.settings.count += 1
        self.settings.uncalibrated += 1

    def insert(self, item: Item, vector: np.ndarray) -> None:
        self._insert(item, vector, picture="")

    def insert_copy(self, item: Item, vector: np.ndarray, content: bytes) -> None:
        path = os.fsencode(Path(COPIES, item.file))
        self._insert(item._replace(path=path, source=COPIES.encode()), vector, as_picture(content))

    def update(self, old: Item, new: Item) -> None:
        self._images.edit(old, new)
        if new.label != old.label:
            self.settings.uncalibrated += 1

    def delete(self, rows: Many[int]) -> None:
        removed = self._images.remove(rows)
        self.settings.count -= removed
        self.settings.uncalibrated += removed

    def is_copy(self, item: Item) -> bool:
        return item.source == COPIES.encode()

    def picture_of(self, item: Item) -> Path | bytes:
        if self.is_copy(item):
            records = self._images.records([item.row], ["picture"])
            if records:  # Another writer may have removed the image.
                return base64.b64decode(records[0]["picture"])
        return item.file

    def send(self) -> None:
        """Store the changes so far, and make them visible to readers."""
        self._images.send()
        self.publish()

    def publish(self) -> None:
        """Update the classes of the images that were sent, and store any new calibration.

        If anything has changed, it stores a new revision, which makes readers drop their caches.
        """
        has_settled_classes = self.classes.settle()
        zeros = np.zeros(self.settings.dim)
        facts: list[Record] = []
        if self._new_damping is not None:
            for i, direction in enumerate(self._new_damping):
                facts.append(fact_record("damping", [str(i)], None, direction))
            details = {"fields": self.settings.calibration, "directions": len(self._new_damping)}
            facts.append(fact_record("calibration", [], details, zeros))
        if facts or has_settled_classes or self._images.has_sent:
            revision = {"token": uuid.uuid4().hex, "uncalibrated": self.settings.uncalibrated}
            facts.append(fact_record("revision", [], revision, zeros))
            self.collection.upsert(FACTS, facts)
        self._new_damping = None
        self._images.has_sent = False
