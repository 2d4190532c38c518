"""Works out which items of a catalogue to add, update or remove."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .._data import Sample, as_label
from .._errors import KSPDError
from .._files import StrPath, absolute, as_on_disk, box_of, digest_of, file_of, stamp_of, unicode_forms
from .catalogue import LOOK_AHEAD, Catalogue, Item, Key
from .listing import Listing


@dataclass
class Changes:
    """What `Index.add` did. `skipped` has a message for each image that could not be read."""

    added: int = 0
    updated: int = 0
    removed: int = 0
    skipped: list[str] = field(default_factory=list)


def _candidate_ids(path: bytes) -> Iterator[str]:
    """Yield ids for an image, without end. The caller takes the first one that is free.

    The first is a hash of the last three components of the path, so it does not depend on where
    the whole collection lies. Each later one takes in one more parent folder.
    """
    components = path.split(os.sep.encode())
    seed = b"/".join(components[-3:])
    parents = components[:-3]
    while True:
        yield hashlib.sha256(seed).hexdigest()[:12]
        parent = parents.pop() if parents else b""
        seed = parent + b"/" + seed


def _first_choice_of_id(sample: Sample) -> str:
    return sample.id or next(_candidate_ids(os.fsencode(sample.path)))


class Update:
    """Applies one listing to a catalogue, and counts what it did in `changes`.

    Call `plan`, embed the samples that it returns, and pass them to `put`. A listing that brings
    its own vectors needs only `put`.
    """

    def __init__(self, catalogue: Catalogue, listing: Listing) -> None:
        self.changes = Changes()
        self._catalogue = catalogue
        self._listing = listing
        self._source = listing.source
        self._stamps: dict[Path, str | None] = {}  # Taken by `plan`, before a file is embedded.
        self._digests: dict[Path, str | None] = {}

    def plan(self) -> list[Sample]:
        """Update the images whose files are unchanged, and return those that must be embedded."""
        pending = []
        for sample in self._with_look_ahead(self._listing.samples):
            id_owner = self._other_owner_of_id(sample)
            old = self._find("path", os.fsencode(sample.path))
            stamp = stamp_of(sample.path)
            self._stamps[sample.path] = stamp
            if old is None:
                old = self._find_moved(sample)
            if old and stamp and not id_owner and self._file_is_unchanged(old, sample.path, stamp):
                self._update_fields(old, self._item_for(sample, old)._replace(stamp=stamp))
            else:
                pending.append(sample)
        return pending

    def put(self, samples: Sequence[Sample], vectors: np.ndarray) -> None:
        """Store the samples with their vectors, (samples, dim).

        Each replaces any item that has its path or its id.
        """
        vector_file = self._listing.vectors
        stamps = vector_file.stamps if vector_file else self._stamps
        for sample, vector in zip(self._with_look_ahead(samples), vectors, strict=True):
            id_owner = self._other_owner_of_id(sample)
            old = self._find("path", os.fsencode(sample.path))
            stamp = stamps.get(sample.path)
            # `plan` does not run for a `.npz` file, so its moved and unchanged images show here.
            if vector_file and stamp and old is None:
                old = self._find_moved(sample)
            item = self._item_for(sample, old)
            if vector_file and old and not id_owner and self._has_vector(old, vector):
                self._update_fields(old, item)
                continue

            item = item._replace(stamp=stamp, digest=self._digest_to_store(sample.path, stamp))
            replaced_rows = [other.row for other in (id_owner, old) if other]
            if replaced_rows:
                self._catalogue.delete(replaced_rows)
                self.changes.updated += 1
            else:
                self.changes.added += 1
            self._catalogue.insert(item, vector)

    def prune(self, everything: bool = False) -> None:
        """Remove the items that are no longer in DATA.

        If DATA is a file, these are the items that were last added from it and that it no longer
        lists. If it is a folder, they are the items from it or under it whose files have gone.

        Args:
            everything: Remove every item that DATA does not list, wherever it came from.
        """
        listing = self._listing
        listed_paths = {os.fsencode(sample.path) for sample in listing.samples}
        if everything:
            candidates = list(self._catalogue.all_items())
        else:
            candidates = list(self._catalogue.find("source", self._source))

        if listing.root.is_dir() and not everything:
            candidates += self._catalogue.under(listing.root)
            # A file that still exists is kept, even if the listing passed over it. The exception is
            # a name whose case was changed, since some file systems still open the old name.
            lowercase_paths = {path.lower() for path in listed_paths}
            candidates = [
                item for item in candidates if item.path.lower() in lowercase_paths or _has_gone(item, self._source)
            ]
        gone = {item.row for item in candidates if item.path not in listed_paths}
        self._catalogue.delete(gone)
        self.changes.removed += len(gone)

    def _with_look_ahead(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """Yield the samples, and tell the catalogue before each batch what will be looked up."""
        catalogue = self._catalogue
        for start in range(0, len(samples), LOOK_AHEAD):
            batch = samples[start : start + LOOK_AHEAD]
            catalogue.look_ahead("path", (os.fsencode(sample.path) for sample in batch))
            catalogue.look_ahead("id", map(_first_choice_of_id, batch))
            if catalogue.settings.count:
                # These are generators, so no file is hashed for a store that does not look ahead.
                paths = (sample.path for sample in batch if self._may_have_moved(sample))
                catalogue.look_ahead("digest", map(self._cached_digest, paths))
            yield from batch

    def _may_have_moved(self, sample: Sample) -> bool:
        """Return whether `_find_moved` will look this sample up by its digest."""
        if sample.id:
            return False
        vector_file = self._listing.vectors
        if vector_file is not None and sample.path not in vector_file.stamps:
            return False
        return self._find("path", os.fsencode(sample.path)) is None

    def _find(self, key: Key, value: str | bytes) -> Item | None:
        return next(self._catalogue.find(key, value), None)

    def _find_moved(self, sample: Sample) -> Item | None:
        """Return an item that has the sample's bytes, and whose own file has gone.

        A sample with an id from a table is not looked up, since its id already identifies it.
        """
        if sample.id or not self._catalogue.settings.count:
            return None
        for item in self._catalogue.find("digest", self._cached_digest(sample.path)):
            if not self._catalogue.has_picture(item):
                return item
        return None

    def _other_owner_of_id(self, sample: Sample) -> Item | None:
        """Return the item at another path that has the sample's id. The sample will replace it.

        Raises:
            KSPDError: If that item came from other DATA and its image still exists.
        """
        if not sample.id:
            return None
        owner = self._find("id", sample.id)
        if owner is None or owner.path == os.fsencode(sample.path):
            return None
        if owner.source != self._source and self._catalogue.has_picture(owner):
            raise KSPDError(
                f"The id {sample.id!r} of {sample.path} already names {owner.file}, "
                "which came from other DATA. "
                "Nothing was changed. Give it another id, or remove that image first."
            )
        return owner

    def _item_for(self, sample: Sample, old: Item | None) -> Item:
        """Return the item to store for a sample. `old` is the image's present item, if any."""
        path = os.fsencode(sample.path)
        label = sample.label
        meta = json.dumps(sample.meta) if sample.meta else None
        if old is None:
            id = sample.id or self._free_id(path)
            return Item(0, id, path, label, meta, stamp=None, digest=None, source=self._source)

        # Only an empty cell in a table's label column removes a label.
        if not label and "label" not in self._listing.columns:
            label = old.label
        # Only the table that the image was last added from can remove its columns.
        is_own_table = self._listing.columns and old.source == self._source
        if not meta and not is_own_table:
            meta = old.meta
        id = sample.id or old.id
        return old._replace(id=id, path=path, label=label, meta=meta, source=self._source)

    def _free_id(self, path: bytes) -> str:
        return next(id for id in _candidate_ids(path) if not self._find("id", id))

    def _update_fields(self, old: Item, new: Item) -> None:
        if new == old:
            return
        self._catalogue.update(old, new)
        # A new stamp or source is only bookkeeping, and is not reported as an update.
        if new._replace(stamp=old.stamp, source=old.source) != old:
            self.changes.updated += 1

    def _has_vector(self, item: Item, vector: np.ndarray) -> bool:
        _, stored = self._catalogue.vectors(np.array([item.row]))
        return np.allclose(stored, vector, rtol=0, atol=1e-6)

    def _file_is_unchanged(self, item: Item, path: Path, stamp: str) -> bool:
        if stamp == item.stamp:
            return True
        # Copying a file changes its modification time, but not its bytes.
        return bool(item.digest) and self._cached_digest(path) == item.digest

    def _cached_digest(self, path: Path) -> str | None:
        """Return the file's digest, and keep it for `put`, so that each file is hashed once."""
        if path not in self._digests:
            self._digests[path] = digest_of(path)
        return self._digests[path]

    def _digest_to_store(self, path: Path, stamp: str | None) -> str | None:
        """Return the file's digest, if the file still has the `stamp` from before it was embedded.

        If it has changed since, its present bytes may not be the ones that were embedded.
        """
        if not stamp:
            return None
        digest = self._digests.pop(path, None) or digest_of(path)
        if digest and stamp_of(path) == stamp:
            return digest
        return None


def _has_gone(item: Item, source: bytes) -> bool:
    """Return whether an item that the DATA `source` no longer lists counts as deleted."""
    if not file_of(item.file).exists():
        return True
    # A box exists only in the DATA that lists it, so it has gone even though its file is there.
    return box_of(item.file) is not None and item.source == source


def _items_at(catalogue: Catalogue, path: Path) -> list[Item]:
    """Return the items of a file, or those in a folder, however the path's accents are encoded."""
    for spelling in [as_on_disk(path), *map(Path, unicode_forms(str(path)))]:
        items = [
            *catalogue.find("path", os.fsencode(spelling)),
            *catalogue.boxes_in(spelling),
            *catalogue.under(spelling),
        ]
        if items:
            return items
    return []


def rows_to_remove(
    catalogue: Catalogue, paths: Iterable[StrPath], ids: Iterable[str], labels: Iterable[str]
) -> set[int]:
    """Return the rows of the images that have any of these paths, ids or labels.

    A path may be a file or a folder. If no image is at a path, it is tried as an id.

    Raises:
        KSPDError: If nothing was given, or if any path, id or label matches no image.
    """
    found: dict[str, list[Item]] = {}  # The keys describe what was asked for, for the message.
    for path in paths:
        if not str(path).strip():
            raise KSPDError("One of the paths is empty, so nothing was removed. Give a file or a folder.")
        items = _items_at(catalogue, absolute(path))
        if not items:
            items = list(catalogue.find("id", as_label(str(path))))
        found[f"the path {path}"] = items
    for id in ids:
        found[f"the id {id!r}"] = [*catalogue.find("id", id), *catalogue.find("id", as_label(id))]
    for label in labels:
        found[f"the label {label!r}"] = list(catalogue.find("label", as_label(label)))
    if not found:
        raise KSPDError("Name what to remove: a path, an id or a label.")

    rows: set[int] = set()
    for description, items in found.items():
        if not items:
            raise KSPDError(f"No image in the index has {description}, so nothing was removed. Check the spelling.")
        rows.update(item.row for item in items)
    return rows
