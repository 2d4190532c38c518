"""Bringing a catalogue's items into line with a listing of DATA."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from .._console import say
from .._data import Dataset, DataSource, Sample, as_data, as_label, read_data, require_real_classes
from .._embedding import VectorFile
from .._errors import KSPDError
from .._files import StrPath, absolute, as_on_disk, box_of, digest_of, file_of, stamp_of, unicode_forms
from .catalogue import LOOK_AHEAD, Catalogue, Item, Key


@dataclass(frozen=True)
class Listing:
    """DATA, as an index takes it."""

    root: Path
    split: str | None
    samples: Sequence[Sample]
    columns: Sequence[str] = ()
    vectors: VectorFile | None = None

    @classmethod
    def read(cls, data: DataSource, split: str | None, label: str | None = None, measured: bool = False) -> Self:
        root = absolute(data := as_data(data))
        if root.suffix.lower() == ".npz" and not root.is_dir():
            if split is not None:
                raise KSPDError(f"{data} has no splits. Give the split to `kspd embed`.")
            file = VectorFile.read(root)
            dataset = Dataset(root, file.samples, [])
        else:
            file, dataset = None, read_data(data, split)
        if measured:
            require_real_classes(dataset)
        samples = dataset.samples
        if label is not None:
            samples = [replace(sample, label=as_label(label)) for sample in samples]
        return cls(root, split, samples, dataset.columns, file and replace(file, samples=samples))

    @classmethod
    def of_queries(cls, data: object, split: str | None, preferred: Sequence[str] = ("test", "val")) -> Self:
        """With no `split`, the first of `preferred` that DATA has, or else all of it."""
        if data is None:
            raise KSPDError(
                f"The split {split!r} is of DATA, and there is none. Give a folder, a table or a .npz file."
            )
        listing = cls.read(data := as_data(data), split, measured=True)
        if split is None and (queries := [sample for sample in listing.samples if sample.role in ("query", "both")]):
            say(f"Using the queries of {data}.")
            return replace(listing, split="query", samples=queries)
        for name in preferred if split is None else ():
            if samples := [sample for sample in listing.samples if sample.split == name]:
                say(f"Using the {name} split of {data}.")
                return replace(listing, split=name, samples=samples)
        return listing

    @property
    def source(self) -> bytes:
        return os.fsencode(self.root) + (b"\0" + self.split.encode() if self.split else b"")


def require_same_model(file: VectorFile, name: str) -> None:
    if f"model-{file.fingerprint}" != name:
        raise KSPDError(
            f"{file.file} was written by another model than the index's. Build with the --model that wrote it, "
            "or embed again with the index itself as MODEL."
        )


@dataclass
class Changes:
    """What `Index.add` did. `skipped` has a message for each image that could not be read."""

    added: int = 0
    updated: int = 0
    removed: int = 0
    skipped: list[str] = field(default_factory=list)


def _ids_for(path: bytes) -> Iterator[str]:
    """Ids to try in turn. They come from the path's last parts, and so do not depend on where the photographs lie."""
    parts = path.split(os.sep.encode())
    seed = b"/".join(parts[-3:])
    del parts[-3:]
    while True:
        yield hashlib.sha256(seed).hexdigest()[:12]
        seed = (parts.pop() if parts else b"") + b"/" + seed


class Update:
    """One listing's changes to a catalogue: `plan`, then `put` for what must be embedded."""

    def __init__(self, catalogue: Catalogue, listing: Listing) -> None:
        self._catalogue, self._listing, self.changes = catalogue, listing, Changes()
        self._source = listing.source
        self._stamps: dict[Path, str | None] = {}
        self._digests: dict[Path, str | None] = {}

    def _digest_once(self, path: Path) -> str | None:
        """Kept for `put`, so that a file is hashed once."""
        if path not in self._digests:
            self._digests[path] = digest_of(path)
        return self._digests[path]

    def _has_digest(self, path: Path, digest: str | None) -> bool:
        return bool(digest) and self._digest_once(path) == digest

    def _find(self, key: Key, value: str | bytes) -> Item | None:
        return next(self._catalogue.find(key, value), None)

    def _new_id(self, path: bytes) -> str:
        return next(id for id in _ids_for(path) if not self._find("id", id))

    def _looked_ahead(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        """The samples, with the catalogue told in advance what will be asked about them."""
        catalogue, file = self._catalogue, self._listing.vectors
        for start in range(0, len(samples), LOOK_AHEAD):
            part = samples[start : start + LOOK_AHEAD]
            catalogue.look_ahead("path", (os.fsencode(sample.path) for sample in part))
            catalogue.look_ahead("id", (sample.id or next(_ids_for(os.fsencode(sample.path))) for sample in part))
            if catalogue.settings.count:
                paths = (s.path for s in part if not s.id and (file is None or s.path in file.stamps))
                new = (path for path in paths if not self._find("path", os.fsencode(path)))
                catalogue.look_ahead("digest", map(self._digest_once, new))
            yield from part

    def _item(self, sample: Sample, old: Item | None) -> Item:
        """What the catalogue should hold. Only an empty cell removes a label, and only their own table the columns."""
        path, label, meta = os.fsencode(sample.path), sample.label, json.dumps(sample.meta) if sample.meta else None
        if old is None:
            return Item(0, sample.id or self._new_id(path), path, label, meta, None, None, self._source)
        if "label" not in self._listing.columns:
            label = label or old.label
        if not self._listing.columns or old.source != self._source:
            meta = meta or old.meta
        return old._replace(id=sample.id or old.id, path=path, label=label, meta=meta, source=self._source)

    def _holder(self, sample: Sample) -> Item | None:
        """The other image that has this sample's id, and may give it up."""
        holder = self._find("id", sample.id) if sample.id else None
        if holder is None or holder.path == os.fsencode(sample.path):
            return None
        if holder.source != self._source and self._catalogue.has_picture(holder):
            raise KSPDError(
                f"The id {sample.id!r} of {sample.path} already names {holder.file}, which came from other DATA. "
                "Nothing was changed. Give it another id, or remove that image first."
            )
        return holder

    def _moved_here(self, sample: Sample) -> Item | None:
        """The item whose file has gone, and had this sample's bytes. A table's id says that by itself."""
        if sample.id or not self._catalogue.settings.count:
            return None
        twins = self._catalogue.find("digest", self._digest_once(sample.path))
        return next((item for item in twins if not self._catalogue.has_picture(item)), None)

    def _keep(self, old: Item, new: Item) -> None:
        if new != old:
            self._catalogue.update(old, new)
            self.changes.updated += new._replace(stamp=old.stamp, source=old.source) != old

    def plan(self) -> list[Sample]:
        """Update whatever needs no embedding, and return the samples that do."""
        pending = []
        for sample in self._looked_ahead(self._listing.samples):
            holder, old = self._holder(sample), self._find("path", os.fsencode(sample.path))
            stamp = self._stamps[sample.path] = stamp_of(sample.path)
            old = old or self._moved_here(sample)
            # A copy changes a file's time and not its bytes.
            if old and stamp and not holder and (stamp == old.stamp or self._has_digest(sample.path, old.digest)):
                self._keep(old, self._item(sample, old)._replace(stamp=stamp))
            else:
                pending.append(sample)
        return pending

    def put(self, samples: Sequence[Sample], vectors: np.ndarray) -> None:
        file = self._listing.vectors
        for sample, vector in zip(self._looked_ahead(samples), vectors, strict=True):
            holder, old = self._holder(sample), self._find("path", os.fsencode(sample.path))
            stamp = (file.stamps if file else self._stamps).get(sample.path)
            if file and stamp:
                old = old or self._moved_here(sample)
            item = self._item(sample, old)
            if file and old and not holder and self._holds(old, vector):
                self._keep(old, item)
                continue
            digest = stamp and (self._digests.pop(sample.path, None) or digest_of(sample.path))
            # The digest of a file that changed since it was listed may not be that of what was embedded.
            item = item._replace(stamp=stamp, digest=digest if digest and stamp_of(sample.path) == stamp else None)
            if replaced := [other.row for other in (holder, old) if other]:
                self._catalogue.delete(replaced)
                self.changes.updated += 1
            else:
                self.changes.added += 1
            self._catalogue.insert(item, vector)

    def _holds(self, item: Item, vector: np.ndarray) -> bool:
        return np.allclose(self._catalogue.vectors(np.array([item.row]))[1], vector, 0, 1e-6)

    def prune(self, everything: bool = False) -> None:
        """Drop the items that this DATA once held and now lacks, or with `everything` all that it lacks."""
        listing = self._listing
        listed = {os.fsencode(sample.path) for sample in listing.samples}
        items = list(self._catalogue.all_items() if everything else self._catalogue.find("source", self._source))
        if listing.root.is_dir() and not everything:
            # A file that the listing passed over has not gone. One renamed in its case has, even if it still opens.
            spelled = {path.lower() for path in listed}
            items += self._catalogue.under(listing.root)
            items = [item for item in items if item.path.lower() in spelled or _has_gone(item, self._source)]
        gone = {item.row for item in items if item.path not in listed}
        self._catalogue.delete(gone)
        self.changes.removed += len(gone)


def _has_gone(item: Item, source: bytes) -> bool:
    """A box that its table lists no more has gone, though its file is there."""
    return not file_of(item.file).exists() or (box_of(item.file) is not None and item.source == source)


def _at_path(catalogue: Catalogue, path: Path) -> list[Item]:
    """The items of that file or those in that folder, however its accents are spelled."""
    for spelling in [as_on_disk(path), *map(Path, unicode_forms(str(path)))]:
        if found := [
            *catalogue.find("path", os.fsencode(spelling)),
            *catalogue.boxes_in(spelling),
            *catalogue.under(spelling),
        ]:
            return found
    return []


def rows_to_remove(
    catalogue: Catalogue, paths: Iterable[StrPath], ids: Iterable[str], labels: Iterable[str]
) -> set[int]:
    """A path may be a folder, or failing that an id. Whatever names nothing is an error."""
    found: dict[str, list[Item]] = {}
    for name in paths:
        if not str(name).strip():
            raise KSPDError("An empty path names no image. Nothing was removed.")
        with_id = catalogue.find("id", as_label(str(name)))
        found[f"the path {name}"] = _at_path(catalogue, absolute(name)) or list(with_id)
    found |= {f"the id {id!r}": [*catalogue.find("id", id), *catalogue.find("id", as_label(id))] for id in ids}
    found |= {f"the label {label!r}": list(catalogue.find("label", as_label(label))) for label in labels}
    if not found:
        raise KSPDError("Name what to remove: a path, an id or a label.")
    for what, items in found.items():
        if not items:
            raise KSPDError(f"No image in the index has {what}, so nothing was removed. Check the spelling.")
    return {item.row for items in found.values() for item in items}
