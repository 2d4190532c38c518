"""Caches the image records that one catalogue has fetched, and sends its changes in batches."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from collections.abc import Collection as Rows
from typing import NamedTuple

import numpy as np

from ..._data import thumbnail
from ..._errors import RequestError
from ..catalogue import Item
from .class_records import ClassRecords
from .collection import Collection
from .layout import (
    FACTS,
    IMAGES,
    ITEM_FIELDS,
    MAX_BYTES,
    Record,
    fact_record,
    has_tag,
    image_record,
    image_row,
    item_of,
    tags_of,
)

_SENT_AT_ONCE = 500
_MAX_CACHED = 20_000  # The cached items and the fetched tags count towards this together.
_PICTURE_SIDE = 512
_CONTENT_FIELDS = ["vector", "picture"]  # The fields of a record that an `Item` does not have.


def as_picture(content: bytes) -> str:
    """Return an image as a JPEG in base64, shrunk to 512 px or until it fits its field."""
    side = _PICTURE_SIDE
    while True:
        buffer = io.BytesIO()
        thumbnail(content, side).save(buffer, "JPEG", quality=80)
        text = base64.b64encode(buffer.getvalue()).decode()
        if len(text) <= MAX_BYTES["picture"]:
            return text
        side = side * 3 // 4


class _Edit(NamedTuple):
    """An unsent change to an item: `old` is the item as it was read, and `new` as it should be."""

    old: Item
    new: Item

    def applied_to(self, current: Item) -> Item:
        """Change only the edited fields, so that another writer's changes to the others stay."""
        fields = zip(current, self.old, self.new, strict=True)
        return Item._make(stored if old == new else new for stored, old, new in fields)


class Images:
    """One catalogue's access to the partition `images`.

    `with_tag` includes the changes that have not been sent yet.

    Args:
        classes: Is told which classes change, before their images are sent.
        require_claim: Is called before sending. It raises if this writer may no longer write.
    """

    def __init__(
        self, collection: Collection, classes: ClassRecords, dim: int, require_claim: Callable[[], None]
    ) -> None:
        self._collection = collection
        self._classes = classes
        self._dim = dim
        self._require_claim = require_claim
        self._unsent: dict[int, Record | None] = {}  # New records by row. None removes the row.
        self._edits: dict[int, _Edit] = {}
        self.has_sent = False
        self._clear_cache()

    def _clear_cache(self) -> None:
        self._items: dict[int, Item] = {}
        self._rows_by_tag: dict[int, set[int]] = defaultdict(set)
        self._fetched_tags: set[int] = set()  # The tags for which `_rows_by_tag` is complete.

    def make_room(self, limit: int = _MAX_CACHED) -> None:
        """If the cache has grown past `limit`, send the changes and clear it."""
        if len(self._fetched_tags) + len(self._items) > limit:
            self.send()
            self._clear_cache()

    def _remember(self, item: Item) -> None:
        self._forget(item.row)
        self._items[item.row] = item
        for tag in tags_of(item):
            self._rows_by_tag[tag].add(item.row)

    def _forget(self, row: int) -> None:
        if old := self._items.pop(row, None):
            for tag in tags_of(old):
                self._rows_by_tag[tag].discard(row)

    def _remember_fetched(self, records: Iterable[Record]) -> None:
        """Cache records from Milvus, except for the rows that have newer, unsent changes."""
        for record in records:
            if record["row"] not in self._unsent and record["row"] not in self._edits:
                self._remember(item_of(record))

    def fetch(self, tags: Iterable[int]) -> None:
        """Cache all items that have any of these tags."""
        if new_tags := set(tags) - self._fetched_tags:
            self._remember_fetched(self._collection.query(IMAGES, has_tag(new_tags), ITEM_FIELDS))
            self._fetched_tags |= new_tags

    def with_tag(self, tag: int) -> list[Item]:
        """Return the items that have this tag, sorted by row."""
        if tag not in self._fetched_tags:
            self.fetch([tag])
        return [self._items[row] for row in sorted(self._rows_by_tag.get(tag, ()))]

    def records(self, rows: Rows[int], fields: list[str]) -> list[Record]:
        """Return the records of the rows that exist, each with at least its row and `fields`."""
        records = []
        rows_to_fetch = []
        for row in rows:
            if row in self._unsent:
                if record := self._unsent[row]:
                    records.append(record)
            elif row >= 0:
                rows_to_fetch.append(row)
        return records + self._collection.get(IMAGES, rows_to_fetch, fields, self._dim)

    def put(self, item: Item, vector: np.ndarray, picture: str) -> None:
        """Add an image, or replace the one that has its id."""
        item = item._replace(row=image_row(item.id))
        record = image_record(item, vector, picture)
        old = self._items.get(item.row)
        if old and old.id != item.id:
            raise RequestError(
                f"The ids {item.id!r} and {old.id!r} happen to have the same hash, "
                "so Milvus cannot store both. Change one of them."
            )
        self._edits.pop(item.row, None)
        self._unsent[item.row] = record
        self._remember(item)
        self._send_if_full()

    def edit(self, old: Item, new: Item) -> None:
        """Change an item's fields, and keep its vector and its picture."""
        # A new id means a new row, and an unsent record has no stored version to edit.
        if new.id != old.id or old.row in self._unsent:
            for record in self.records([old.row], _CONTENT_FIELDS):
                self.remove([old.row])
                self.put(new, np.asarray(record["vector"], np.float32), record["picture"])
            return
        image_record(new, np.empty(0), "")  # This raises now if the item is too large to store.
        if earlier_edit := self._edits.get(old.row):
            old = earlier_edit.old
        self._edits[old.row] = _Edit(old, new)
        self._remember(new)
        self._send_if_full()

    def remove(self, rows: Rows[int]) -> int:
        """Remove the rows, and return how many of them existed.

        This sends nothing, so readers never miss an image that is removed and then put back.
        """
        not_cached = [row for row in rows if row not in self._items]
        self._remember_fetched(self._collection.get(IMAGES, not_cached, ITEM_FIELDS))
        existing = set(rows) & self._items.keys()
        for row in existing:
            self._edits.pop(row, None)
            self._unsent[row] = None
            self._forget(row)
        return len(existing)

    def _send_if_full(self) -> None:
        if len(self._unsent) + len(self._edits) >= _SENT_AT_ONCE:
            self.send()
            # `look_ahead` usually makes room. This higher limit is for writers that skip it.
            self.make_room(2 * _MAX_CACHED)

    def send(self) -> None:
        """Send the unsent changes to Milvus.

        The stored records are read again first, since another writer may have changed or removed
        them. Milvus can only replace a whole record, so an edit also needs its vector and picture.
        """
        if not self._unsent and not self._edits:
            return
        self._require_claim()
        # A change affects the class that the image leaves, and the class that it joins.
        replaced = self._collection.get(IMAGES, self._unsent, ["label"])
        records = [record for record in self._unsent.values() if record is not None]
        changed_labels = {record["label"] for record in [*replaced, *records]}

        all_fields = [*ITEM_FIELDS, *_CONTENT_FIELDS]
        for stored in self._collection.get(IMAGES, self._edits, all_fields, self._dim):
            item = self._edits[stored["row"]].applied_to(item_of(stored))
            vector = np.asarray(stored["vector"], np.float32)
            records.append(image_record(item, vector, stored["picture"]))
            changed_labels.update([stored["label"], item.label or ""])
        changed_labels.discard("")

        columns = {name for record in records for name in item_of(record).columns}
        zeros = np.zeros(self._dim)
        column_facts = [fact_record("column", [name], name, zeros) for name in columns]
        removed_rows = [row for row, record in self._unsent.items() if record is None]

        self.has_sent = True
        self._classes.note(changed_labels)
        self._collection.upsert(FACTS, column_facts)
        self._collection.upsert(IMAGES, records)
        self._collection.delete(IMAGES, removed_rows)
        self._unsent = {}
        self._edits = {}
