"""Defines how an index is stored as the records of a Milvus collection. See docs/formats.md too.

Every record has the same fields, and its primary key is `row`. There are two partitions:

- `images` has a record for each image. Its row is a hash of the image's id, and is not negative.
- `facts` has everything else, under negative rows. A fact's field `id` says which kind it is:
  "settings", "revision", "calibration", "damping", "class", "note", "column" or "trained".

A record is found by its tags. A tag is a hash of a value that the record has, such as its label
or a folder above its file. So a condition contains only numbers, and no text needs escaping.
"""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
from pymilvus import CollectionSchema, DataType, FieldSchema

from ..._errors import RequestError
from ..._files import box_of, file_of
from ..catalogue import Item

FORMAT_VERSION = 1
IMAGES = "images"
FACTS = "facts"
HASH_RANGE = 2**63  # Every tag, and so every image's row, is less than this.
MAX_DIM = 32_768
MAX_BYTES = {"id": 512, "label": 1024, "details": 16_384, "picture": 65_535}
MAX_TAGS = 1024
ITEM_FIELDS = ["id", "label", "details"]  # The fields that `item_of` needs, besides the row.

Record = dict[str, Any]


def schema(dim: int) -> CollectionSchema:
    fields = [
        FieldSchema("row", DataType.INT64, is_primary=True),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=dim),
        FieldSchema("tags", DataType.ARRAY, element_type=DataType.INT64, max_capacity=MAX_TAGS),
        *(FieldSchema(name, DataType.VARCHAR, max_length=size) for name, size in MAX_BYTES.items()),
    ]
    return CollectionSchema(fields, "An index of kspd-retrieval")


def tag(kind: str, *parts: str | bytes) -> int:
    """Hash a value to a number below `HASH_RANGE`, as in `tag("label", "sparrow")`.

    Stored collections contain these numbers, so this function must never change.
    """
    digest = hashlib.blake2b(kind.encode(), digest_size=8)
    for part in parts:
        content = part if isinstance(part, bytes) else part.encode(errors="surrogatepass")
        digest.update(len(content).to_bytes(8, "little") + content)
    return int.from_bytes(digest.digest(), "little") % HASH_RANGE


def column_tag(*name_and_value: str) -> int:
    """Return the tag for having a column, or with a second argument for having that value in it.

    It does not depend on how accents are encoded.
    """
    return tag("column", *(unicodedata.normalize("NFC", text) for text in name_and_value))


def image_row(id: str) -> int:
    """Return an image's row. It depends only on the id, so all writers agree on it."""
    return tag("id", id)


def fact_row(kind: str, *parts: str | bytes) -> int:
    """Return a fact's row, which is negative. `parts` tell apart the facts of one kind."""
    return -1 - tag(kind, *parts) // 2


def has_tag(tags: Iterable[int]) -> str:
    """Return the condition that a record has at least one of these tags."""
    return f"array_contains_any(tags, {sorted(tags)})"


def is_among(rows: Iterable[int]) -> str:
    """Return the condition that a record has one of these rows."""
    return f"row in {sorted(rows)}"


def tags_of(item: Item) -> set[int]:
    """Return a tag for each value by which a catalogue or a filter can find this item."""
    values = {
        "id": item.id,
        "path": item.path,
        "label": item.label,
        "digest": item.digest,
        "source": item.source,
    }
    tags = {tag(key, value) for key, value in values.items() if value is not None}
    file = item.file
    tags |= {tag("folder", os.fsencode(folder)) for folder in file.parents}
    if box_of(file):
        tags.add(tag("boxed", os.fsencode(file_of(file))))
    for name, value in item.columns.items():
        tags |= {column_tag(name), column_tag(name, value)}
    return tags


def image_record(item: Item, vector: np.ndarray, picture: str) -> Record:
    """Return an image's record. `picture` is a JPEG in base64 for a copy, and is otherwise empty.

    Raises:
        RequestError: If the item exceeds a limit of the collection's fields.
    """
    details = {
        "path": str(item.file),
        "meta": item.columns,
        "stamp": item.stamp,
        "digest": item.digest,
        "source": os.fsdecode(item.source),
    }
    # A file name need not be valid Unicode. Such characters become escapes, which JSON reads back.
    encoded = json.dumps(details, ensure_ascii=False).encode(errors="backslashreplace").decode()
    texts = {"id": item.id, "label": item.label or "", "details": encoded}
    tags = sorted(tags_of(item))
    for field, text in texts.items():
        size = len(text.encode())
        if size > MAX_BYTES[field]:
            what = "path and columns" if field == "details" else field
            raise RequestError(
                f"In Milvus an image's {what} may take {MAX_BYTES[field]:,} bytes, and the image "
                f"{item.id[:40]!r} needs {size:,}. Shorten its {what}."
            )
    if len(tags) > MAX_TAGS:
        # Each column takes two tags. The advice leaves a third of the tags for the other values.
        raise RequestError(
            f"The image {item.id!r} has too many columns for Milvus. Give it fewer than {MAX_TAGS // 3}."
        )
    return {"row": item.row, "vector": vector, "tags": tags, "picture": picture, **texts}


def item_of(record: Record) -> Item:
    details = json.loads(record["details"])
    return Item(
        row=record["row"],
        id=record["id"],
        path=os.fsencode(details["path"]),
        label=record["label"] or None,
        meta=json.dumps(details["meta"]) if details["meta"] else None,
        stamp=details["stamp"],
        digest=details["digest"],
        source=os.fsencode(details["source"]),
    )


def fact_record(kind: str, key: Iterable[str], details: object, vector: np.ndarray, label: str = "") -> Record:
    """Return a fact's record.

    Args:
        key: Tells this fact apart from the others of its kind. It is empty if there is only one.
        details: Any value that can be stored as JSON.
        vector: Milvus needs a vector in every record, so a fact that has none is given zeros.
    """
    return {
        "row": fact_row(kind, *key),
        "vector": np.asarray(vector, np.float32),
        "tags": [tag(kind)],
        "id": kind,
        "label": label,
        "details": json.dumps(details),
        "picture": "",
    }
