"""The changes that a person makes: adding a photograph, relabelling and removing.

Each function writes through a `Journal`. It leaves `Record.listed` alone, so that `sync.py` can tell a
person's change from DATA's.
"""

import io
import os
import time
import uuid
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .._console import some
from .._data import ImageSource, as_label, as_text, read_image, suffix_of
from .._errors import KSPDError, RequestError
from .._files import StrPath, absolute, as_on_disk, digest_of, unicode_forms
from .history import Journal
from .naming import Calibrated
from .records import OWN_COLUMNS, Listed, Record, checked_label, checked_text
from .store import Store
from .views import forget


class NoSuchImageError(RequestError):
    """The index has no image with an id."""


@dataclass(frozen=True)
class Photograph:
    """The checked arguments of `Index.add_image`. `content` is the bytes of the image's file."""

    content: bytes
    label: str | None
    id: str | None
    meta: Mapping[str, str]

    @classmethod
    def of(cls, image: ImageSource, label: str | None, id: str | None, meta: Mapping[str, str] | None) -> Self:
        if meta and (not isinstance(meta, Mapping) or any(str(key).strip() in OWN_COLUMNS for key in meta)):
            example = {"store": "north"}
            raise KSPDError(f"meta takes columns besides id and label, such as {example}, not {meta!r}.")
        columns = {
            checked_text("A column", key): checked_text("A column's value", value)
            for key, value in (meta or {}).items()
        }

        source = image.read() if hasattr(image, "read") else image
        picture = read_image(source, min_side=1)
        if min(picture.size) == 0:
            raise KSPDError("The image has no pixels. Check how it was cropped.")
        if isinstance(source, str | os.PathLike):
            content = Path(source).read_bytes()
        elif isinstance(source, bytes | bytearray | memoryview):
            content = bytes(source)
        else:
            picture.save(buffer := io.BytesIO(), "PNG")
            content = buffer.getvalue()
        return cls(content, checked_label(label), checked_text("The id", id) or None, columns)

    def name_for(self, id: str) -> str:
        """Return the name of the copy's file. It is a hash, as a user's id could name another folder."""
        return f"{digest_of(self.content + id.encode())}{suffix_of(self.content)}"


def give_up_id(writer: Journal | Store, store: Store, removed: Record) -> None:
    """Let another image have a removed one's id. The removed one is still remembered by its file."""
    writer.put([replace(removed, id=f"removed-{uuid.uuid4().hex}")], store.vectors([removed.id]))


def _present(store: Store, label: str | None) -> str | None:
    return label and store.documents("former", [label]).get(label, label.encode()).decode()


def _description(label: str | None, stored: list[Record]) -> str:
    if not stored:
        return f"Added a photograph as {label!r}" if label else "Added a photograph with no label"
    before = repr(stored[0].label) if stored[0].label else "no label"
    if label in (None, stored[0].label):
        return f"Kept a photograph that the index already had under {before}"
    return f"Moved a photograph that the index already had from {before} to {label!r}"


def add_image(journal: Journal, photograph: Photograph, vector: np.ndarray) -> str:
    """Do what `Index.add_image` describes, and return the image's id."""
    store, digest = journal.store, str(digest_of(photograph.content))
    given = _present(store, photograph.label)
    id = photograph.id or digest[:16]
    owners = store.find("id", [id])
    same = owners if photograph.id else store.find("digest", [digest])
    same = [record for record in same if record.digest == digest and (record.path or not photograph.id)]
    same = [record for record in same if not record.removed] or same[:1]

    if not journal.change.description:
        journal.describe(_description(given, [record for record in same if not record.removed]))
    unused_pictures = []
    if not same:
        for owner in owners:
            if owner.removed:
                give_up_id(journal, store, owner)
            elif owner.picture:
                unused_pictures.append(owner.picture)
            elif owner.has_file:
                raise RequestError(
                    f"The id {id!r} already names an image that came from a folder or a table. "
                    "Nothing was changed. Give another id, or remove that image first."
                )
        same = [Record(id, digest=digest)]

    generation = Calibrated.read(store).generation
    records = []
    for old in same:
        label, meta = given or old.label, {**old.meta, **photograph.meta}
        picture = old.picture or photograph.name_for(old.id)
        records.append(replace(old, label=label, meta=meta, removed=None, picture=picture, generation=generation))
    pictures: dict[str, bytes | None] = {str(record.picture): photograph.content for record in records}
    journal.put_pictures(pictures)
    journal.put(records, np.stack([vector] * len(records)))
    journal.put_pictures({name: None for name in unused_pictures if name not in pictures})
    forget(store, owners)
    return records[0].id


def image_with(store: Store, id: str) -> Record:
    """Return the image with this id, as typed or in normal form."""
    found = {record.id: record for record in store.find("id", {id, as_text(id)}) if not record.removed}
    if record := found.get(id) or found.get(as_text(id)):
        return record
    raise NoSuchImageError(f"No image has the id {id!r}. It may have been removed.")


def correct(journal: Journal, ids: Collection[str], given: Mapping[str, object]) -> list[str]:
    """Give images these columns, among which may be `label`. Return the ids of those that this changes."""
    store, records = journal.store, []
    columns = {checked_text("A column", name): checked_text("A column's value", value) for name, value in given.items()}
    label, generation = _present(store, checked_label(columns.pop("label", None))), Calibrated.read(store).generation
    found = {record.id: record for record in store.find("id", ids) if not record.removed}
    olds = [found.get(id) or image_with(store, id) for id in dict.fromkeys(ids)]
    for old in olds:
        meta = {name: value for name, value in {**old.meta, **columns}.items() if value or name not in columns}
        new = replace(old, label=label if "label" in given else old.label, meta=meta)
        if new != old:  # Without `listed`, it would not count as corrected.
            listed = old.listed or (Listed(old.label, {}) if old.path else None)
            records.append(replace(new, listed=listed, generation=generation))
    if "label" not in given:
        journal.describe(f"Set {some(list(columns), 3)} of {_counted(records)}")
    else:
        were = f" from {olds[0].label!r}" if olds[0].label and len({old.label for old in olds}) == 1 else ""
        journal.describe(f"Moved {_counted(records)}{were} to {repr(label) if label else 'no label'}")
    journal.put(records)
    return [record.id for record in records]


def _counted(images: Collection[object]) -> str:
    return "an image" if len(images) == 1 else f"{len(images):,} images"


def _images_at(store: Store, path: Path) -> list[Record]:
    """Return the images of a file or in a folder, however the path is spelled."""
    spellings = {*unicode_forms(str(path)), str(as_on_disk(path))}
    found = store.find("path", spellings) + store.find("under", spellings)
    if not found and (digest := digest_of(path)):
        found = [record for record in store.find("digest", [digest]) if is_same_file(record, path, store)]
    return found or store.find("under", [os.path.realpath(path)])


def is_same_file(record: Record, file: Path, store: Store) -> bool:
    """Return whether `file` is the record's own, or its picture, under any spelling."""
    own = record.file or (record.picture and store.folder and store.picture(record.picture))
    with suppress(OSError):
        return isinstance(own, Path) and own.samefile(file)
    return False


def remove(journal: Journal, paths: Collection[StrPath], ids: Iterable[str], labels: Iterable[str]) -> int:
    """Remove the images that have any of these paths, ids or labels. Raises if one of those matches no image."""
    store = journal.store
    found: dict[str, list[Record]] = {}  # The keys describe what was asked for, for the message.
    for path in paths:
        if not str(path).strip():
            raise KSPDError("One of the paths is empty, so nothing was removed. Give a file or a folder.")
        found[f"the path {path}"] = _images_at(store, absolute(path))
    spellings = {id: {id, as_text(id)} for id in ids}
    by_id = {record.id: record for record in store.find("id", set().union(*spellings.values()))} if spellings else {}
    for id, forms in spellings.items():
        found[f"the id {id!r}"] = [by_id[form] for form in forms if form in by_id]
    for label in labels:
        if (present := _present(store, as_label(label))) != as_label(label):
            raise RequestError(f"{label!r} is now {present!r}, and nothing was removed. Give that label.")
        found[f"the label {label!r}"] = store.find("label", [as_label(label) or ""])
    if not found:
        raise KSPDError("Name what to remove: a path, an id or a label.")

    images: dict[str, Record] = {}
    for description, records in found.items():
        if all(record.removed for record in records):
            remedy = "Check the spelling, and give an id as --id or id=." if paths else "Check the spelling."
            raise NoSuchImageError(f"No image in the index has {description}, so nothing was removed. {remedy}")
        images |= {record.id: record for record in records if not record.removed}

    classes = sorted({repr(record.label) for record in images.values() if record.label})
    journal.describe(f"Removed {_counted(images)}{' of ' * bool(classes)}{some(classes, 3)}")
    now, generation = time.time(), Calibrated.read(store).generation
    listed = [record for record in images.values() if record.path]
    journal.put([replace(record, removed=now, picture=None, generation=generation) for record in listed])
    journal.delete([record.id for record in images.values() if not record.path])  # No DATA could bring these back.
    journal.put_pictures({record.picture: None for record in images.values() if record.picture})
    forget(store, list(images.values()))
    return len(images)
