"""One reader's or writer's images: those that it has fetched, and the changes that it has yet to send."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from collections.abc import Collection as Rows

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
_REST = ["vector", "picture"]  # Of a record, beside what its item has.


def as_picture(content: bytes) -> str:
    """An image in base64, as a JPEG of the largest size that fits a field."""
    side = _PICTURE_SIDE
    while True:
        thumbnail(content, side).save(buffer := io.BytesIO(), "JPEG", quality=80)
        if len(text := base64.b64encode(buffer.getvalue()).decode()) <= MAX_BYTES["picture"]:
            return text
        side = side * 3 // 4


def _with_changes(current: Item, old: Item, new: Item) -> Item:
    """`current`, with the fields in which `new` differs from `old`. So another writer's changes to the rest stay."""
    fields = zip(current, old, new, strict=True)
    return Item._make(now if before == after else after for now, before, after in fields)


class Images:
    """What it finds includes the changes that it has not sent yet.

    Args:
        require_claim: Raises if nothing may be sent any more.
    """

    def __init__(
        self, collection: Collection, classes: ClassRecords, dim: int, require_claim: Callable[[], None]
    ) -> None:
        self._collection, self._classes, self._dim, self._require_claim = collection, classes, dim, require_claim
        self._unsent: dict[int, Record | None] = {}  # None removes the row.
        self._edited: dict[int, tuple[Item, Item]] = {}  # As each was read, and as it should be.
        self.has_sent = False
        self._forget_all()

    def _forget_all(self) -> None:
        self._items: dict[int, Item] = {}
        self._rows_with: dict[int, set[int]] = defaultdict(set)
        self._asked: set[int] = set()  # The tags for which `_rows_with` is complete.

    def make_room(self, most: int = _MOST_REMEMBERED) -> None:
        if len(self._asked) + len(self._items) > most:
            self.send()
            self._forget_all()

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
            if record["row"] not in self._unsent and record["row"] not in self._edited:
                self._remember(item_of(record))

    def fetch(self, tags: Iterable[int]) -> None:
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
        self._edited.pop(item.row, None)
        self._unsent[item.row] = record
        self._remember(item)
        self._send_if_full()

    def edit(self, old: Item, new: Item) -> None:
        """Milvus replaces a record whole, so the rest of it is read when this is sent."""
        if new.id != old.id or old.row in self._unsent:
            for record in self.records([old.row], _REST):
                self.remove([old.row])
                self.put(new, np.asarray(record["vector"], np.float32), record["picture"])
            return
        image_record(new, np.empty(0), "")  # What does not fit is refused now.
        self._edited[old.row] = self._edited.get(old.row, [old])[0], new
        self._remember(new)
        self._send_if_full()

    def remove(self, rows: Rows[int]) -> int:
        """Returns how many there were. Nothing is sent here, so an image that is put back is never missing."""
        self._learn(self._collection.get(IMAGES, [row for row in rows if row not in self._items], ITEM_FIELDS))
        found = set(rows) & self._items.keys()
        for row in found:
            self._edited.pop(row, None)
            self._unsent[row] = None
            self._forget(row)
        return len(found)

    def _send_if_full(self) -> None:
        if len(self._unsent) + len(self._edited) >= _SENT_AT_ONCE:
            self.send()
            self.make_room(2 * _MOST_REMEMBERED)  # For a writer that never looks ahead.

    def send(self) -> None:
        """The stored records are read again first, since another writer may have changed or removed them."""
        if not (self._unsent or self._edited):
            return
        self._require_claim()
        labels = {record["label"] for record in self._collection.get(IMAGES, self._unsent, ["label"])}
        records = list(filter(None, self._unsent.values()))
        labels.update(record["label"] for record in records)
        for stored in self._collection.get(IMAGES, self._edited, [*ITEM_FIELDS, *_REST], self._dim):
            item = _with_changes(item_of(stored), *self._edited[stored["row"]])
            records.append(image_record(item, np.asarray(stored["vector"], np.float32), stored["picture"]))
            labels.update([stored["label"], item.label or ""])
        names = {name for record in records for name in item_of(record).columns}

        self.has_sent = True
        self._classes.note(labels - {""})
        self._collection.upsert(FACTS, [fact_record("column", [name], name, np.zeros(self._dim)) for name in names])
        self._collection.upsert(IMAGES, records)
        self._collection.delete(IMAGES, [row for row, record in self._unsent.items() if record is None])
        self._unsent, self._edited = {}, {}
