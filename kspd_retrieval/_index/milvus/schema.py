"""Defines how an index is stored as the entities of a Milvus collection. See docs/formats.md too.

Every entity has the same fields, and its primary key `row` is a hash. One partition has the images that can be found,
under rows from 0 up. The other has every other fact, under negative rows. Entities are found by their rows and their
tags, so a condition has only numbers in it, and no text needs escaping.
"""

import base64
import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pymilvus import CollectionSchema, DataType, FieldSchema

from ..._data import COPIES
from ..._errors import RequestError
from ..._files import box_of, digest_of
from ..records import TAG_RANGE, Listed, Record, column_tag, migrated_listing, tag
from ..store import Found, Key, Settings

FORMAT_VERSION = 2
PARTITIONS = ["images", "facts"]  # Those of a rebuilt collection have a suffix.
MAX_DIM = 32_768
MAX_BYTES = {"id": 512, "label": 1024, "details": 16_384, "picture": 65_535}
MAX_TAGS = 1024
RECORD_FIELDS = ["id", "label", "details"]
IMAGE_ROWS, FACT_ROWS = range(TAG_RANGE), range(-TAG_RANGE // 2, 0)
_BYTES_IN_A_PART = MAX_BYTES["picture"] // 4 * 3

Entity = dict[str, Any]
Hit = tuple[float, Entity]


def schema(dim: int) -> CollectionSchema:
    fields = [
        FieldSchema("row", DataType.INT64, is_primary=True),
        FieldSchema("vector", DataType.FLOAT_VECTOR, dim=dim),
        FieldSchema("tags", DataType.ARRAY, element_type=DataType.INT64, max_capacity=MAX_TAGS),
        *(FieldSchema(name, DataType.VARCHAR, max_length=size) for name, size in MAX_BYTES.items()),
    ]
    return CollectionSchema(fields, "An index of kspd-retrieval")


def fact_row(kind: str, *key: str) -> int:
    return -1 - tag(kind, *key) // 2


def rows_of(id: str) -> tuple[int, int]:
    """Return an image's row, and its row once it is removed. They depend on the id alone, so all writers agree."""
    return tag("id", id), fact_row("removed", id)


def has_tag(tags: Iterable[int]) -> str:
    """Return the condition that an entity has at least one of these tags."""
    return f"array_contains_any(tags, {sorted(tags) or [-1]})"


def tags_for(key: Key, value: str) -> list[int]:
    """Return the tags of which the records that `Store.find` asks for have one."""
    if key in ("label", "digest"):
        return [tag(key, value)]
    return [tag(kind, os.fsencode(value)) for kind in (("folder", "boxed") if key == "under" else (key,))]


def _tags_of(record: Record) -> list[int]:
    tags = [*record.filter_tags(), *map(column_tag, record.meta), tag("generation", str(record.generation))]
    if record.removed:
        tags.append(tag("removed"))
    if record.digest:
        tags.append(tag("digest", record.digest))
    if record.source:
        tags.append(tag("source", os.fsencode(record.source)))
    if record.path and record.file:
        tags.append(tag("path", os.fsencode(record.path)))
        tags += [tag("folder", os.fsencode(folder)) for folder in record.file.parents]
        if box_of(record.path):
            tags.append(tag("boxed", os.fsencode(record.file)))
    return sorted(set(tags))


def _as_json(value: object) -> str:
    # A file name need not be valid Unicode. Such characters become escapes, which JSON reads back.
    return json.dumps(value, ensure_ascii=False, default=dict).encode(errors="backslashreplace").decode()


def entity_of(record: Record, vector: np.ndarray) -> Entity:
    """Raises a RequestError if the record is too large for the collection's fields."""
    names = "path", "meta", "removed", "picture", "source", "stamp", "digest", "generation"
    details = {name: getattr(record, name) for name in names}
    details["listed"] = record.listed if record.is_corrected else record.listed is not None
    texts = {"id": record.id, "label": record.label or "", "details": _as_json(details)}
    for field, text in texts.items():
        if (size := len(text.encode())) > MAX_BYTES[field]:
            what = "path and columns" if field == "details" else field
            raise RequestError(
                f"In Milvus an image's {what} may take {MAX_BYTES[field]:,} bytes, and the image "
                f"{record.id[:40]!r} needs {size:,}. Shorten its {what}."
            )
    if len(tags := _tags_of(record)) > MAX_TAGS:
        # Each column takes two tags. The advice leaves a third of the tags for the other values.
        raise RequestError(
            f"The image {record.id!r} has too many columns for Milvus. Give it fewer than {MAX_TAGS // 3}."
        )
    return {"row": rows_of(record.id)[bool(record.removed)], "vector": vector, "tags": tags, "picture": "", **texts}


def record_of(entity: Entity) -> Record:
    details, label = json.loads(entity["details"]), entity["label"] or None
    if "listed" not in details:  # Migration leaves the entities of format version 1 as they are, if it can.
        listed = migrated_listing(details["path"], label, details["meta"])
    elif isinstance(stored := details.pop("listed"), bool):  # True means that DATA said what the record has.
        listed = Listed(label, details["meta"]) if stored else None
    else:
        listed = Listed(*stored)
    return Record(entity["id"], label=label, listed=listed, **details)


def found_of(hits: list[list[Hit]], k: int) -> Found:
    """Turn each query's first `k` hits into arrays."""
    counts = np.array([min(k, len(each)) for each in hits], int)
    scores = [score for each in hits for score, _ in each[:k]]
    entities = [entity for each in hits for _, entity in each[:k]]
    details = json.loads(f"[{','.join(entity['details'] for entity in entities)}]")  # One call is much quicker.
    ids = (entity["id"] for entity in entities)
    paths = (each["path"] or str(Path(COPIES, each["picture"])) for each in details)
    labels = (entity["label"] or None for entity in entities)
    metas = (each["meta"] for each in details)

    found = Found.nothing(len(hits), counts.max(initial=0))
    objects = (np.fromiter(values, object) for values in (ids, paths, labels, metas))
    found.put(np.arange(found.scores.shape[1]) < counts[:, None], (np.clip(scores, -1, 1), *objects))
    return found


def fact(kind: str, key: Iterable[str], details: object, dim: int, **fields: object) -> Entity:
    """Return a fact's entity. `key` tells it from the others of its kind. Milvus needs a vector even in a fact."""
    keys = {"row": fact_row(kind, *key), "tags": [tag(kind)], "id": kind}
    return (
        keys | {"vector": np.zeros(dim, np.float32), "details": _as_json(details), "label": "", "picture": ""} | fields
    )


def document_parts(kind: str, name: str, content: bytes, dim: int) -> list[Entity]:
    """Split a document into entities. The first says where the others are, so storing it last switches all at once."""
    starts = range(0, max(1, len(content)), _BYTES_IN_A_PART)
    texts = [base64.b64encode(content[start : start + _BYTES_IN_A_PART]).decode() for start in starts]
    digest = str(digest_of(content))
    details = {"name": name, "digest": digest, "parts": len(texts)}
    head = fact("document", [kind, name], details, dim, picture=texts[0], tags=[tag("document", kind)])
    return [
        head,
        *(fact("part", [kind, name, digest, str(i)], None, dim, picture=texts[i]) for i in range(1, len(texts))),
    ]


def part_rows(kind: str, head: Entity) -> list[int]:
    details = json.loads(head["details"])
    return [fact_row("part", kind, details["name"], details["digest"], str(i)) for i in range(1, details["parts"])]


def revision_fact(dim: int) -> Entity:
    """Return a new revision. Storing it makes readers drop their caches."""
    return fact("revision", [], uuid.uuid4().hex, dim)


def settings_fact(settings: Settings, partitions: list[str]) -> Entity:
    return fact(
        "settings", [], asdict(settings) | {"format_version": FORMAT_VERSION, "partitions": partitions}, settings.dim
    )
