"""How an index is laid out in a collection. docs/formats.md describes it.

Every record has the same fields. The partition `images` has a record for each image, under a row that is not
negative. The partition `facts` has the rest, under negative rows: the settings, the calibration and the classes.

A record is found by its tags, which are hashes of texts. So a filter holds only numbers, and nothing needs escaping.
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
IMAGES, FACTS = "images", "facts"
ROWS = 2**63
MAX_DIM = 32_768
MAX_BYTES = {"id": 512, "label": 1024, "details": 16_384, "picture": 65_535}
MAX_TAGS = 1024
ITEM_FIELDS = ["id", "label", "details"]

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
    """A number from 0 to 2⁶³ − 1. Stored collections rely on it, so it must never change."""
    digest = hashlib.blake2b(kind.encode(), digest_size=8)
    for part in parts:
        content = part if isinstance(part, bytes) else part.encode(errors="surrogatepass")
        digest.update(len(content).to_bytes(8, "little") + content)
    return int.from_bytes(digest.digest(), "little") % ROWS


def column_tag(*name_and_value: str) -> int:
    """Of the images that have this column, or this value in it, however its accents are spelled."""
    return tag("column", *(unicodedata.normalize("NFC", text) for text in name_and_value))


def image_row(id: str) -> int:
    """From the id alone, so that two writers agree on it, and an upsert replaces the image."""
    return tag("id", id)


def fact_row(kind: str, *parts: str | bytes) -> int:
    return -1 - tag(kind, *parts) // 2


def has_tag(tags: Iterable[int]) -> str:
    return f"array_contains_any(tags, {sorted(tags)})"


def is_among(rows: Iterable[int]) -> str:
    return f"row in {sorted(rows)}"


def tags_of(item: Item) -> set[int]:
    keys = {"id": item.id, "path": item.path, "label": item.label, "digest": item.digest, "source": item.source}
    tags = {tag(key, value) for key, value in keys.items() if value is not None}
    tags |= {tag("folder", os.fsencode(folder)) for folder in item.file.parents}
    if box_of(item.file):
        tags.add(tag("boxed", os.fsencode(file_of(item.file))))
    for name, value in item.columns.items():
        tags |= {column_tag(name), column_tag(name, value)}
    return tags


def image_record(item: Item, vector: np.ndarray, picture: str) -> Record:
    """`picture` is a JPEG in base64, or empty."""
    details = {"path": str(item.file), "meta": item.columns, "stamp": item.stamp, "digest": item.digest}
    details["source"] = os.fsdecode(item.source)
    # A file's name need not be Unicode. JSON reads the escape for such a character back as it was.
    encoded = json.dumps(details, ensure_ascii=False).encode(errors="backslashreplace").decode()
    texts = {"id": item.id, "label": item.label or "", "details": encoded}
    tags = sorted(tags_of(item))
    for field, text in texts.items():
        if len(text.encode()) > MAX_BYTES[field]:
            what = "path and columns" if field == "details" else field
            raise RequestError(
                f"In Milvus an image's {what} may take {MAX_BYTES[field]:,} bytes, and the image {item.id[:40]!r} "
                f"needs {len(text.encode()):,}. Shorten that."
            )
    if len(tags) > MAX_TAGS:
        raise RequestError(f"The image {item.id!r} has too many columns for Milvus. Keep it under {MAX_TAGS // 3}.")
    return {"row": item.row, "vector": vector, "tags": tags, "picture": picture, **texts}


def item_of(record: Record) -> Item:
    details = json.loads(record["details"])
    path, source = os.fsencode(details["path"]), os.fsencode(details["source"])
    meta = json.dumps(details["meta"]) if details["meta"] else None
    label = record["label"] or None
    return Item(record["row"], record["id"], path, label, meta, details["stamp"], details["digest"], source)


def fact_record(kind: str, key: Iterable[str], details: object, vector: np.ndarray, label: str = "") -> Record:
    """`key` tells it from the other facts of its kind."""
    texts = {"id": kind, "label": label, "details": json.dumps(details), "picture": ""}
    return {"row": fact_row(kind, *key), "vector": np.asarray(vector, np.float32), "tags": [tag(kind)], **texts}
