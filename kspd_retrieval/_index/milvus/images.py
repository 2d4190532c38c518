"""One reader's or writer's images: those that it has fetched, and the changes that it has yet to send."""

import base64
import io
from collections import defaultdict
from collections.abc import Collection as Rows
from collections.abc import Iterable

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

_SENT_AT_ONCE, _MOST_REMEMBERED = 500, 20_000
_PICTURE_SIDE = 512


def as_picture(content: bytes) -> str:
    """An image in base64, as a JPEG of the largest size that fits a field."""
    side = _PICTURE_SIDE
    while True:
        thumbnail(content, side).save(buffer := io.BytesIO(), "JPEG", quality=80)
        if len(text := base64.b64encode(buffer.getvalue()).decode()) <= MAX_BYTES["picture"]:
            return text
        side = side * 3 // 4


class Images:
    """What it finds includes the changes that it has not sent yet."""

    def __init__(self, collection: Collection, classes: ClassRecords, dim: int) -> None:
        self._collection, self._classes, self._dim = collection, classes, dim
        self._items: dict[int, Item] = {}
        self._rows_with: dict[int, set[int]] = defaultdict(set)
        self._asked: set[int] = set()  # The tags for which `_rows_with` is complete.
        self._unsent: dict[int, Record | None] = {}  # None removes the row.
        self._labels: set[str | None] = set()  # Those whose classes the unsent changes alter.
        self._columns: set[str] = set()
        self.has_sent = False

    def _remember(self, item: Item) -> None:
        self._forget(item.row)
        self._items[item.row] = item
        for tag in tags_of(item):
            self._rows_with[tag].add(item.row)

    def _forget(self, row: int) -> None:
        if old := self._items.pop(row, None):
            for tag in tags_of(old):
                self._rows_with[tag].discard(row)

    def _learn(self, records: Iterable[Record]) -> None:
        for record in records:
            if record["row"] not in self._unsent:
                self._remember(item_of(record))

    def fetch(self, tags: Iterable[int]) -> None:
        if len(self._asked) + len(self._items) > _MOST_REMEMBERED:
            self.send()
            self._items, self._rows_with, self._asked = {}, defaultdict(set), set()
        if new := set(tags) - self._asked:
            self._learn(self._collection.query(IMAGES, has_tag(new), ITEM_FIELDS))
            self._asked |= new

    def with_tag(self, tag: int) -> list[Item]:
        if tag not in self._asked:
            self.fetch([tag])
        return [self._items[row] for row in sorted(self._rows_with.get(tag, ()))]

    def records(self, rows: Rows[int], fields: list[str]) -> list[Record]:
        """Of those of the rows that exist. They have at least the row and these fields."""
        unsent = [self._unsent[row] for row in rows if row in self._unsent]
        sent = [row for row in rows if row >= 0 and row not in self._unsent]
        return [*filter(None, unsent), *self._collection.get(IMAGES, sent, fields, self._dim)]

    def put(self, item: Item, vector: np.ndarray, picture: str) -> None:
        item = item._replace(row=image_row(item.id))
        record = image_record(item, vector, picture)
        if (old := self._items.get(item.row)) and old.id != item.id:
            raise RequestError(f"The ids {item.id!r} and {old.id!r} happen to have one hash. Change either.")
        self._unsent[item.row] = record
        self._labels.add(item.label)
        self._columns.update(item.columns)
        self._remember(item)
        if len(self._unsent) >= _SENT_AT_ONCE:
            self.send()

    def remove(self, rows: Rows[int]) -> int:
        """Returns how many there were. Nothing is sent here, so an image that is put back is never missing."""
        self._learn(self._collection.get(IMAGES, [row for row in rows if row not in self._items], ITEM_FIELDS))
        found = [self._items[row] for row in set(rows) if row in self._items]
        for item in found:
            self._unsent[item.row] = None
            self._labels.add(item.label)
            self._forget(item.row)
        return len(found)

    def send(self) -> None:
        if not self._unsent:
            return
        self.has_sent = True
        self._classes.note([label for label in self._labels if label is not None])
        columns = [fact_record("column", [name], name, np.zeros(self._dim)) for name in self._columns]
        self._collection.upsert(FACTS, columns)
        self._collection.upsert(IMAGES, [record for record in self._unsent.values() if record])
        self._collection.delete(IMAGES, [row for row, record in self._unsent.items() if record is None])
        self._unsent, self._labels, self._columns = {}, set(), set()
