"""Brings an index's records in line with DATA, without undoing what people have done.

It is a three-way merge. `Record.listed` is what DATA said last time, so both DATA's changes and a person's can be told
from it. Only DATA's changes are applied. Where both changed one thing, the person wins, and that is a conflict.
"""

import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .._console import some, warn
from .._data import Sample
from .._embedding import Chunk
from .._errors import KSPDError
from .._files import box_of, digest_of, file_of, stamp_of
from .listing import Listing
from .naming import Calibrated
from .records import Listed, Record
from .results import Changes
from .store import Store, batches
from .teaching import class_records, give_up_id, is_same_file

_PERSONS_FIELDS = ("label", "meta", "removed", "picture")


@dataclass
class _Step:
    """What becomes of one image of DATA. `is_update` says whether the user would notice a change to `old`."""

    old: Record | None
    new: Record
    is_update: bool = False


class Sync:
    """Applies one listing to a store. Call its methods in their order here, inside `writing` blocks.

    Args:
        label: A person's label for every image.
        overwrite: Let DATA win over people's changes.
    """

    def __init__(self, store: Store, listing: Listing, label: str | None = None, overwrite: bool = False) -> None:
        self._store, self._listing, self._label, self._overwrite = store, listing, label, overwrite
        self.changes = Changes()
        self._unembedded: dict[Path, _Step] = {}
        self._edits: list[_Step] = []
        self._displaced: list[Record] = []  # Other records, whose ids DATA now gives to its own images.
        self._pruned: list[Record] = []
        self._claimed: dict[str, Sample] = {}  # The ids of the records that DATA still lists.
        self._roots = {str(listing.root), os.path.realpath(listing.root)}  # The known spellings of DATA's path.
        self._digest_of = functools.cache(self._digest)
        self._real_path = functools.cache(os.path.realpath)

    def plan(self, prune: bool = False) -> list[Sample]:
        """Work out every change without making any, and return the samples that must be embedded."""
        store = self._store
        self._listing = listing = self._listing.renamed(class_records(store))
        listing.require_model(store.state.settings.model)
        self._generation = Calibrated.read(store).generation
        stamps = listing.vectors.stamps if listing.vectors else {s.path: stamp_of(s.path) for s in listing.samples}
        self._stamps: Mapping[Path, str | None] = stamps  # They are taken before any file is read.

        samples = {sample.path: sample for sample in listing.samples}
        records = self._match(list(samples.values()))
        unchanged = self._with_same_vector(records) if listing.vectors else self._with_same_file(records)
        for path, sample in samples.items():
            step = self._merge(sample, records.get(path), is_same_image=path in unchanged)
            is_back = step.old and step.old.removed and not step.new.removed  # Its vector may be an earlier model's.
            if path not in unchanged or is_back:
                self._unembedded[path] = step
            elif step.new != step.old:
                self._edits.append(step)
        self._name_new_records()
        if prune:
            self._plan_pruning()
        # The boxes of one photograph are embedded together, so that it is decoded once.
        by_file = defaultdict(list)
        for path in self._unembedded:
            by_file[file_of(path) if box_of(path) else path].append(samples[path])
        return [sample for group in by_file.values() for sample in group]

    def plan_to_drop_the_rest(self) -> None:
        """Also remove every image that DATA does not list, wherever it came from."""
        self._pruned = [record for page in self._store.pages() for record in page if record.id not in self._claimed]

    def describe(self) -> Changes:
        """Return what the plan would do, in place of doing it."""
        for step in [*self._edits, *self._unembedded.values()]:
            if action := self._count(step):
                self.changes.planned.append(f"{action} {step.new.path}")
        self.changes.removed = len(self._pruned)
        self.changes.planned += [f"remove {record.path}" for record in self._pruned]
        return self.changes

    def edit(self) -> None:
        """Make the changes that need no embedding."""
        store = self._store
        moved = [step for step in self._edits if step.old and step.old.id != step.new.id]
        vectors = store.vectors([step.old.id for step in moved if step.old])  # First, since two may swap their ids.
        for record in self._displaced:
            if record.removed:
                give_up_id(store, record)
        if moved:
            store.put([step.new for step in moved], vectors)
        for steps in batches([step for step in self._edits if step.old and step.old.id == step.new.id]):
            store.put(self._rebased(steps, needs_vector=False))
        for step in self._edits:
            self._count(step)

    def put(self, samples: Sequence[Sample], vectors: np.ndarray) -> None:
        """Store embedded samples. Those that the plan did not ask for are ignored."""
        wanted = {sample.path: row for row, sample in enumerate(samples) if sample.path in self._unembedded}
        steps = [self._unembedded.pop(path) for path in wanted]
        for path, step in zip(wanted, steps, strict=True):
            step.new = replace(step.new, digest=self._digest_of(path))
            self._count(step)
            self._edits.append(step)
        self._store.put(self._rebased(steps, needs_vector=True), vectors[list(wanted.values())])

    def finish(self) -> Changes:
        """Delete the records that were pruned, and those that got another id."""
        store = self._store
        written = {step.new.id for step in self._edits}
        former = [step.old.id for step in self._edits if step.old]
        current = {record.id: record for record in store.find("id", [record.id for record in self._pruned])}
        pruned = [record.id for record in self._pruned if current.get(record.id) == record]
        store.delete({*former, *pruned} - written)
        self.changes.removed = len(pruned)

        may_have_labels = self._label or self._listing.columns or any(sample.label for sample in self._listing.samples)
        if self.changes.added and not may_have_labels and store.count_classes():
            warn(
                "The new images have no label, so they cannot help to recognise a query. "
                "To label them, add them again with --label."
            )
        return self.changes

    def _digest(self, path: Path) -> str | None:
        """Hash a file, if it is still what was or will be embedded."""
        stamp = self._stamps.get(path)
        digest = stamp and digest_of(path)
        return digest if stamp_of(path) == stamp else None

    def _is_own(self, record: Record) -> bool:
        """Return whether the record was last listed by this DATA, however its path was spelled then."""
        root, _, split = (record.source or "").partition("\0")
        if not root or self._real_path(root) != self._real_path(str(self._listing.root)):
            return False
        self._roots.add(root)
        return split == (self._listing.split or "")

    def _match(self, samples: Sequence[Sample]) -> dict[Path, Record]:
        """Find each sample's record: by its path, then by the id that DATA gives it, and then by its content."""
        store, records = self._store, {}
        if not store.count() and not store.page(limit=1, removed=True).records:
            return {}

        def claim(sample: Sample, record: Record) -> None:
            records[sample.path], self._claimed[record.id] = record, sample
            self._is_own(record)

        by_path = {record.path: record for record in store.find("path", [str(sample.path) for sample in samples])}
        for sample in samples:
            if record := by_path.get(str(sample.path)):
                claim(sample, record)

        owners = {record.id: record for record in store.find("id", [sample.id for sample in samples if sample.id])}
        for sample in samples:
            owner = owners.get(sample.id or "")
            if (
                owner
                and sample.path not in records
                and owner.id not in self._claimed
                and self._may_replace(owner, sample)
            ):
                claim(sample, owner)

        unmatched = [sample for sample in samples if sample.path not in records]
        alike = defaultdict(list)
        for record in store.find(
            "digest", {digest for sample in unmatched if (digest := self._digest_of(sample.path))}
        ):
            alike[record.digest].append(record)
        for sample in unmatched:
            for record in alike.get(self._digest_of(sample.path), []):
                has_moved = record.file is None or not record.file.exists()
                if record.id not in self._claimed and (has_moved or is_same_file(record, file_of(sample.path), store)):
                    claim(sample, record)
                    break

        for sample in samples:
            if (owner := owners.get(sample.id or "")) and owner != records.get(sample.path):
                self._displace(owner, sample, records.get(sample.path))
        return records

    def _may_replace(self, owner: Record, sample: Sample) -> bool:
        """Return whether the record that has the sample's id is an earlier state of the sample."""
        if owner.digest and owner.digest == self._digest_of(sample.path):
            return True
        return owner.file is not None and (self._is_own(owner) or not (owner.picture or owner.file.exists()))

    def _displace(self, owner: Record, sample: Sample, old: Record | None) -> None:
        """Let the sample have an id that another record has, if that loses nothing."""
        if old and old.removed and not self._overwrite:
            return  # It stays out, under the id that it has.
        listed_as = self._claimed.get(owner.id)
        if owner.removed or (listed_as and listed_as.id):
            self._displaced.append(owner)
        elif listed_as or owner.picture or not self._may_replace(owner, sample):
            raise KSPDError(
                f"The id {sample.id!r} of {sample.path} already names {owner.path or 'an added photograph'}, "
                "which is not from this DATA. Nothing was changed. Give it another id, or remove that image first."
            )
        self._claimed.setdefault(owner.id, sample)

    def _with_same_file(self, records: Mapping[Path, Record]) -> set[Path]:
        """Return the paths whose files are what was embedded. Copying a file changes its stamp, but not its bytes."""
        return {
            path
            for path, record in records.items()
            if self._stamps[path]
            and (self._stamps[path] == record.stamp or (record.digest and record.digest == self._digest_of(path)))
        }

    def _with_same_vector(self, records: Mapping[Path, Record]) -> set[Path]:
        same: set[Path] = set()
        for samples, vectors in self.given_vectors() if records else ():
            rows = [row for row, sample in enumerate(samples) if sample.path in records]
            stored = self._store.vectors([records[samples[row].path].id for row in rows])
            is_same = (np.abs(stored - vectors[rows]) <= 1e-6).all(1)
            same.update(samples[row].path for row in np.array(rows, int)[is_same])
        return same

    def given_vectors(self) -> Iterable[Chunk]:
        """Return the vectors that DATA brings, if it is a `.npz` file."""
        return self._listing.vectors.chunks(self._store.state.settings.dim) if self._listing.vectors else ()

    def _merge(self, sample: Sample, old: Record | None, is_same_image: bool) -> _Step:
        listing, path = self._listing, str(sample.path)
        place: dict[str, Any] = {"path": path, "source": listing.name}
        place["stamp"] = self._stamps.get(sample.path)
        if old and old.picture and not is_same_image and place["stamp"]:
            self.changes.conflicts.append(
                f"{path} has changed. The index also keeps the picture that a person added from it."
            )
            self._detach(old, keeps_id=old.id != sample.id)
            old = None
        if old is None:
            listed = Listed(sample.label, sample.meta)
            new = Record(sample.id or "", label=self._label or sample.label, meta=sample.meta, listed=listed, **place)
            return _Step(None, replace(new, generation=self._generation))

        before = old.listed or Listed(None, {})
        # Only an empty cell takes a label away, and only the table that gave an image its columns takes those away.
        says_label = sample.label is not None or "label" in listing.columns
        says_meta = bool(sample.meta) or (bool(listing.columns) and self._is_own(old))
        now = Listed(sample.label if says_label else before.label, sample.meta if says_meta else before.meta)
        base, ours, theirs = ({"label": label, **meta} for label, meta in (before, (old.label, old.meta), now))
        spoken = [*(["label"] if says_label else []), *([*old.meta, *now.meta] if says_meta else [])]
        merged, disputed = dict(ours), []
        for name in dict.fromkeys(spoken):
            if self._overwrite or ours.get(name) == base.get(name):
                merged[name] = theirs.get(name)
            elif theirs.get(name) not in (base.get(name), ours.get(name)):
                disputed.append(name)
        label = merged.pop("label")
        meta = {name: value for name, value in merged.items() if value is not None}
        removed = None if self._overwrite else old.removed

        has_changed = not is_same_image and bool(place["stamp"] or listing.vectors)
        if removed and (has_changed or (old.listed and now != before)):
            self.changes.conflicts.append(f"{path} has changed in DATA, but a person removed it.")
        elif not removed:
            for name in disputed:
                if name != "label" or not self._label:
                    words = f"the {name} {theirs.get(name)!r} in DATA, but keeps {ours.get(name)!r} in the index"
                    self.changes.conflicts.append(f"{path} now has {words}.")
            if has_changed and old.is_corrected and label != now.label and not disputed and not self._label:
                self.changes.conflicts.append(f"{path} is a new picture, but keeps a person's label {label!r}.")
            label = self._label or label
        self.changes.kept += bool(removed or (not self._label and Listed(label, meta) != now and old.listed))

        id = old.id if removed else sample.id or old.id
        new = replace(old, id=id, label=label, meta=meta, listed=now, removed=removed, **place)
        if has_changed or (label, removed) != (old.label, old.removed):
            new = replace(new, generation=self._generation)
        has_moved = path != old.path and old.path is not None and not is_same_file(old, file_of(path), self._store)
        return _Step(old, new, has_changed or has_moved or (id, label, meta) != (old.id, old.label, old.meta))

    def _detach(self, record: Record, keeps_id: bool = True) -> None:
        """Part the photograph that a person added from the file that it was once the same as."""
        alone = replace(record, path=None, listed=None, source=None, stamp=None)
        self._edits.append(_Step(record, alone if keeps_id else replace(alone, id=Path(str(record.picture)).stem[:16])))

    def _name_new_records(self) -> None:
        """Give an id to each new image that DATA gives none."""
        taken = {step.new.id for step in [*self._unembedded.values(), *self._edits]}
        unnamed = [(step, _candidate_ids(str(step.new.path))) for step in self._unembedded.values() if not step.new.id]
        while unnamed:
            ids = [next(id for id in candidates if id not in taken and not taken.add(id)) for _, candidates in unnamed]  # type: ignore[func-returns-value]
            in_use = {record.id for record in self._store.find("id", ids)}
            for (step, _), id in zip(unnamed, ids, strict=True):
                step.new = replace(step.new, id=id)
            unnamed = [(step, candidates) for step, candidates in unnamed if step.new.id in in_use]

    def _rebased(self, steps: Sequence[_Step], needs_vector: bool) -> list[Record]:
        """Return the steps' records, with what people have changed since the plan. Milvus has no lock to stop them."""
        ids = [step.old.id for step in steps if step.old and step.old.id == step.new.id]
        current = {record.id: record for record in self._store.find("id", ids)}
        records = []
        for step in steps:
            new, now = step.new, current.get(step.new.id)
            if step.old and now:
                changed = [name for name in _PERSONS_FIELDS if getattr(now, name) != getattr(step.old, name)]
                new = replace(new, **{name: getattr(now, name) for name in changed})
            if now or needs_vector:
                records.append(new)
        return records

    def _count(self, step: _Step) -> str | None:
        if step.new.removed:
            return None
        if step.old is None or step.old.removed:
            self.changes.added += 1
            return "add"
        self.changes.updated += step.is_update
        return "update" if step.is_update else None

    def _plan_pruning(self) -> None:
        """Find the images that were plainly deleted from DATA, and warn of those that may only be out of reach."""
        store, listing = self._store, self._listing
        is_folder = listing.root.is_dir()
        candidates = store.find("source", [replace(listing, root=Path(root)).name for root in self._roots])
        if is_folder:
            candidates += store.find("under", self._roots)
        # Where a table's files are missing, its rows may not have been read as the paths that the index has.
        trusts_rows = listing.vectors is not None or all(self._stamps.values())

        deleted, out_of_reach, in_missing_folders = [], defaultdict(list), []
        for record in {record.id: record for record in candidates if record.id not in self._claimed}.values():
            file = record.file
            if record.removed or file is None:
                continue
            # A box exists only in the DATA that lists it, so it has gone even though its file is there.
            was_a_row = not is_folder or (box_of(str(record.path)) is not None and self._is_own(record))
            if os.path.exists(file) and not was_a_row:  # noqa: PTH110 (Path.exists raises where we may not look)
                continue
            if not (was_a_row and trusts_rows) and (obstacle := _obstacle_on_the_way_to(file)):
                out_of_reach[obstacle].append(record)
            elif is_folder and not file.parent.exists():
                in_missing_folders.append(record)
            else:
                deleted.append(record)
        if len(in_missing_folders) > len(listing.samples):  # An unplugged disk can take its folder with it.
            folders = some(sorted({str(record.file.parent) for record in in_missing_folders if record.file}), 3)
            out_of_reach[f"most of DATA has gone, with the folders {folders}"] = in_missing_folders
        else:
            deleted += in_missing_folders
        for obstacle, records in out_of_reach.items():
            warn(
                f"Did not prune {len(records):,} images, since {obstacle}. That is how a disk looks when it is not "
                "mounted. If they really were deleted, use `kspd index remove`."
            )

        for record in deleted:
            if record.picture:
                self.changes.conflicts.append(f"{record.path} has gone from DATA, but a person added it, so it stays.")
                self._detach(record)
            elif record.is_corrected and not self._overwrite and not (self._label and record.label == self._label):
                self.changes.conflicts.append(
                    f"{record.path} has gone from DATA, but a person corrected it, so it stays."
                )
            else:
                self._pruned.append(record)


def _obstacle_on_the_way_to(file: Path) -> str | None:
    """Say why a missing file may not have been deleted. It was if a folder above it is there, and has other things."""
    if os.path.exists(file):  # noqa: PTH110
        return None
    nearest = next(path for path in (file, *file.parents) if os.path.lexists(path) or path == path.parent)
    try:
        with os.scandir(nearest) as entries:
            return None if any(entries) else f"the folder {nearest} is empty"
    except FileNotFoundError:
        return f"{nearest} leads nowhere"
    except OSError as error:
        return f"{nearest} cannot be read ({error.strerror})"


def _candidate_ids(path: str) -> Iterator[str]:
    """Yield ids for an image, without end. The caller takes the first one that is free.

    The first is a hash of the last three components of the path, so it does not depend on where
    the whole collection lies. Each later one takes in one more parent folder.
    """
    components = os.fsencode(path).split(os.sep.encode())
    seed = b"/".join(components[-3:])
    parents = components[:-3]
    while True:
        yield hashlib.sha256(seed).hexdigest()[:12]
        parent = parents.pop() if parents else b""
        seed = parent + b"/" + seed


def in_chunks(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """Join small chunks into ones of at least `size` images, apart from the last."""
    samples: list[Sample] = []
    vectors = []
    for chunk_samples, chunk_vectors in chunks:
        samples += chunk_samples
        vectors.append(chunk_vectors)
        if len(samples) >= size:
            yield samples, np.concatenate(vectors)
            samples, vectors = [], []
    if samples:
        yield samples, np.concatenate(vectors)
