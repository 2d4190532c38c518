"""Brings an index's records in line with DATA, without undoing what people have done.

It is a three-way merge. `Record.listed` is what DATA said last time, so both DATA's changes and a person's can be told
from it. Only DATA's changes are applied. Where both changed one thing, the person wins, and that is a conflict.
"""

import functools
import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .._console import some, warn
from .._data import Sample, export_around, is_number, require_no_twins
from .._embedding import Chunk
from .._errors import KSPDError
from .._files import box_of, digest_of, file_of, stamp_of
from .classes import set_classes
from .history import Journal
from .listing import Listing
from .naming import Calibrated
from .records import Listed, Record
from .results import Changes
from .store import Store, batches
from .teaching import give_up_id, is_same_file
from .views import forget

_PERSONS_FIELDS = ("label", "meta", "removed", "picture")


@dataclass
class _Step:
    """What becomes of one image of DATA. `is_update` says whether the user would notice a change to `old`."""

    old: Record | None
    new: Record
    is_update: bool = False

    @property
    def is_bookkeeping(self) -> bool:
        """Whether it only notes where the file was seen, which is no change to list or to undo."""
        return self.old is not None and self.new == replace(self.old, stamp=self.new.stamp, source=self.new.source)


class _Matcher:
    """Finds the record that each image of DATA already has.

    Attributes:
        stamps: The files' stamps, taken before any is read. A file that cannot be found has none.
        records: The result, by the image's path.
        claimed: The ids of the records that DATA still lists, or whose ids it now gives to other images.
        displaced, replaced: The removed images, and the others, whose ids DATA now gives to other images.
        roots: The spellings of DATA's path that are known.
    """

    def __init__(self, store: Store, listing: Listing, overwrite: bool) -> None:
        self._store, self._listing, self._overwrite = store, listing, overwrite
        self.stamps: Mapping[Path, str | None]
        if listing.vectors:
            self.stamps = listing.vectors.stamps
        else:
            self.stamps = {sample.path: stamp_of(sample.path) for sample in listing.samples}
        self.records: dict[Path, Record] = {}
        self.claimed: dict[str, Sample] = {}
        self.displaced: list[Record] = []
        self.replaced: list[Record] = []
        self.roots = {str(listing.root), os.path.realpath(listing.root)}
        self.digest_of = functools.cache(self._digest)
        self._real_path = functools.cache(os.path.realpath)

    def match(self, samples: Collection[Sample]) -> None:
        """Look by path, then by the id that DATA gives, and then by content."""
        store = self._store
        if not store.count() and not store.page(limit=1, removed=True).records:
            return
        by_path = {record.path: record for record in store.find("path", [str(sample.path) for sample in samples])}
        for sample in samples:
            self._claim(sample, by_path.get(str(sample.path)))

        owners = {record.id: record for record in store.find("id", [sample.id for sample in samples if sample.id])}
        with_used_ids = [(sample, owners[sample.id]) for sample in samples if sample.id in owners]
        for sample, owner in with_used_ids:
            if sample.path not in self.records and self._is_earlier_state(owner, sample):
                self._claim(sample, owner)

        unmatched = [sample for sample in samples if sample.path not in self.records]
        digests = set(filter(None, (self.digest_of(sample.path) for sample in unmatched)))
        by_digest = defaultdict(list)
        for record in store.find("digest", digests):
            by_digest[record.digest].append(record)
        for sample in unmatched:
            for record in by_digest[self.digest_of(sample.path)]:
                if not record.has_file or is_same_file(record, file_of(sample.path), store):  # Else it is a copy.
                    self._claim(sample, record)
                elif self._is_exported(record):  # This is its original. The export's label may be a person's.
                    self._claim(sample, replace(record, listed=None))

        for sample, owner in with_used_ids:
            if owner != self.records.get(sample.path):
                self._hand_over_id(owner, sample)

    def unchanged(self) -> set[Path]:
        """Return the paths of the matched images whose vectors are still right."""
        same: set[Path] = set()
        if self._listing.vectors and self.records:
            for samples, vectors in self._listing.vectors.chunks(self._store.state.settings.dim):
                rows = np.flatnonzero([sample.path in self.records for sample in samples])
                stored = self._store.vectors([self.records[samples[row].path].id for row in rows.tolist()])
                same.update(samples[row].path for row in rows[(np.abs(stored - vectors[rows]) <= 1e-6).all(1)])
            return same
        for path, record in self.records.items():
            stamp = self.stamps[path]  # Copying a file changes this, but not its bytes.
            if stamp and (stamp == record.stamp or (record.digest and record.digest == self.digest_of(path))):
                same.add(path)
        return same

    def is_own(self, record: Record) -> bool:
        """Return whether the record was last listed by this DATA, however its path was spelled then."""
        root, _, split = (record.source or "").partition("\0")
        if not root or self._real_path(root) != self._real_path(str(self._listing.root)):
            return False
        self.roots.add(root)
        return split == (self._listing.split or "")

    def _is_exported(self, record: Record) -> bool:
        root = (record.source or "").partition("\0")[0]
        return bool(root and export_around(Path(root))) and not self.is_own(record)

    def _digest(self, path: Path) -> str | None:
        """Hash a file, if it is still what was or will be embedded."""
        stamp = self.stamps.get(path)
        digest = stamp and digest_of(path)
        return digest if stamp and stamp_of(path) == stamp else None

    def _claim(self, sample: Sample, record: Record | None) -> None:
        if record and sample.path not in self.records and record.id not in self.claimed:
            self.records[sample.path], self.claimed[record.id] = record, sample
            self.is_own(record)  # This notes the spelling of its source.

    def _is_earlier_state(self, owner: Record, sample: Sample) -> bool:
        """Return whether the sample may replace the record that has its id."""
        if owner.digest and owner.digest == self.digest_of(sample.path):
            return True
        return owner.path is not None and (self.is_own(owner) or not (owner.picture or owner.has_file))

    def _hand_over_id(self, owner: Record, sample: Sample) -> None:
        """Let the sample have an id that another record has. Raises if that would lose an image."""
        own, listed_as = self.records.get(sample.path), self.claimed.get(owner.id)
        if own and own.removed and not self._overwrite:
            return  # It stays out, under the id that it has.
        gets_another_id = listed_as is not None and listed_as.id is not None
        is_replaced = listed_as is None and not owner.picture and self._is_earlier_state(owner, sample)
        if owner.removed:
            self.displaced.append(owner)
        elif is_replaced:
            self.replaced.append(owner)
        elif not gets_another_id:
            raise KSPDError(
                f"The id {sample.id!r} of {sample.path} already names {owner.path or 'an added photograph'}, "
                "which is not from this DATA. Nothing was changed. Give it another id, or remove that image first."
            )
        self.claimed.setdefault(owner.id, sample)


def _three_way(base: Listed, ours: Listed, theirs: Listed) -> tuple[Listed, list[str]]:
    """Apply to `ours` what changed from `base` to `theirs`. Also describe each field that both have changed."""
    before, kept, said = ({"label": label, **meta} for label, meta in (base, ours, theirs))
    disputes = []
    for name in kept | said:
        if kept.get(name) == before.get(name):
            kept[name] = said.get(name)
        elif said.get(name) not in (before.get(name), kept.get(name)):
            disputes.append(f"the {name} {said.get(name)!r} in DATA, but keeps {kept.get(name)!r} in the index")
    label = kept.pop("label")
    return Listed(label, {name: value for name, value in kept.items() if value is not None}), disputes


class Sync:
    """Applies one listing to a store. Call `plan`, `edit`, `put` and `finish` in turn, inside `writing` blocks.

    Args:
        label: A person's label for every image.
        overwrite: Let DATA win over people's changes.

    Attributes:
        writer: What makes the changes. A journal may take the store's place, before `edit`.
    """

    def __init__(self, store: Store, listing: Listing, label: str | None = None, overwrite: bool = False) -> None:
        self.writer: Journal | Store = store
        self._store, self._listing, self._label, self._overwrite = store, listing, label, overwrite
        self.changes = Changes()
        self._unembedded: dict[Path, _Step] = {}
        self._edits: list[_Step] = []
        self._pruned: list[Record] = []

    @property
    def written(self) -> list[str]:
        """The ids of the images that have been stored or changed."""
        return [step.new.id for step in self._edits]

    def plan(self, prune: bool = False) -> list[Sample]:
        """Work out every change without making any, and return the samples that must be embedded."""
        store = self._store
        listing, self._present = self._listing, store.renames()
        self._label = self._present.get(self._label, self._label)
        listing.require_model(store.state.settings.model)
        self._generation = Calibrated.read(store).generation
        labels = {self._present.get(sample.label, sample.label or "") for sample in listing.samples}
        if listing.columns and not self._overwrite and not self._label and any(map(is_number, labels)):
            require_no_twins(labels, store.class_sizes())

        samples = {sample.path: sample for sample in listing.samples}
        self._matcher = _Matcher(store, listing, self._overwrite)
        self._matcher.match(samples.values())
        unchanged = self._matcher.unchanged()
        for path, sample in samples.items():
            step = self._step_for(sample, self._matcher.records.get(path), is_same_image=path in unchanged)
            is_back = step.old and step.old.removed and not step.new.removed  # Its vector may be an earlier model's.
            if path not in unchanged or is_back:
                self._unembedded[path] = step
            elif step.new != step.old:
                self._edits.append(step)
        if prune:
            self._plan_pruning()
        self._name_new_records()

        by_file = defaultdict(list)  # The boxes of one photograph are embedded together, so that it is decoded once.
        for path in self._unembedded:
            by_file[file_of(path) if box_of(path) else path].append(samples[path])
        return [sample for group in by_file.values() for sample in group]

    def plan_to_drop_the_rest(self) -> None:
        """Also remove every image that DATA does not list, wherever it came from."""
        listed = self._matcher.claimed
        self._pruned = [record for page in self._store.pages() for record in page if record.id not in listed]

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
        for record in self._matcher.displaced:
            give_up_id(self.writer, store, record)
        self.writer.put([step.new for step in moved], vectors)
        for steps in batches([step for step in self._edits if step.old and step.old.id == step.new.id]):
            self.writer.put(self._rebased([step for step in steps if not step.is_bookkeeping], needs_vector=False))
            store.put(self._rebased([step for step in steps if step.is_bookkeeping], needs_vector=False))
        for step in self._edits:
            self._count(step)

    def put(self, samples: Sequence[Sample], vectors: np.ndarray) -> None:
        """Store embedded samples. Those that the plan did not ask for are ignored."""
        wanted = {sample.path: row for row, sample in enumerate(samples) if sample.path in self._unembedded}
        steps = [self._unembedded.pop(path) for path in wanted]
        for path, step in zip(wanted, steps, strict=True):
            step.new = replace(step.new, digest=self._matcher.digest_of(path))
            if path in self._listing.owned and not (step.new.picture or step.new.removed):  # Its index may remove it.
                step.new = replace(
                    step.new, picture=f"{digest_of(f'{step.new.digest}{step.new.id}'.encode())}{path.suffix}"
                )
                self.writer.put_pictures({str(step.new.picture): path.read_bytes()})
            self._count(step)
            self._edits.append(step)
        self.writer.put(self._rebased(steps, needs_vector=True), vectors[list(wanted.values())])

    def finish(self) -> Changes:
        """Delete the records that were pruned, and those that got another id."""
        store = self._store
        former = [step.old.id for step in self._edits if step.old]
        current = {record.id: record for record in store.find("id", [record.id for record in self._pruned])}
        pruned = [record.id for record in self._pruned if current.get(record.id) == record]
        self.writer.delete({*former, *pruned}.difference(self.written))
        replaced = [step.old for step in self._edits if step.old and step.old.digest != step.new.digest]
        forget(store, [*replaced, *self._pruned, *self._matcher.replaced])
        self.changes.removed = len(pruned)
        if self._listing.classes:
            set_classes(self.writer, store, self._listing.classes, self._overwrite)

        may_have_labels = self._label or self._listing.columns or any(sample.label for sample in self._listing.samples)
        if self.changes.added and not may_have_labels and store.count_classes():
            warn(
                "The new images have no label, so they cannot help to recognise a query. "
                "To label them, add them again with --label."
            )
        return self.changes

    def _step_for(self, sample: Sample, old: Record | None, is_same_image: bool) -> _Step:
        path, stamp = str(sample.path), self._matcher.stamps.get(sample.path)
        is_new_image = not is_same_image and bool(stamp or self._listing.vectors)
        if old and old.picture and is_new_image and stamp:
            self._conflict(path, "has changed. The index also keeps the picture that a person added from it")
            self._detach(old, keeps_id=old.id != sample.id)
            old = None
        if old is None:
            listed = Listed(sample.label, sample.meta)
            label = self._label or self._as_now(listed).label
            new = Record(sample.id or "", path, label, sample.meta, listed, source=self._listing.name, stamp=stamp)
            return _Step(None, replace(new, generation=self._generation))

        listed, (label, meta), disputes = self._merged(sample, old)
        removed = None if self._overwrite else old.removed
        if removed and (is_new_image or (old.listed and old.listed != listed)):
            self._conflict(path, "has changed in DATA, but a person removed it")
        elif not removed and not self._label:
            for dispute in disputes:
                self._conflict(path, f"now has {dispute}")
            if is_new_image and label != self._as_now(listed).label and not disputes:
                self._conflict(path, f"is a new picture, but keeps a person's label {label!r}")
        if not removed:
            label = self._label or label
        self.changes.kept += bool(removed) or (not self._label and (label, meta) != self._as_now(listed))

        id = old.id if removed else sample.id or old.id
        new = replace(old, id=id, path=path, label=label, meta=meta, listed=listed, removed=removed)
        new = replace(new, source=self._listing.name, stamp=stamp if is_same_image or is_new_image else old.stamp)
        if is_new_image or (label, removed) != (old.label, old.removed):
            new = replace(new, generation=self._generation)
        has_moved = old.path not in (None, path) and not is_same_file(old, file_of(path), self._store)
        return _Step(old, new, is_new_image or has_moved or (id, label, meta) != (old.id, old.label, old.meta))

    def _merged(self, sample: Sample, old: Record) -> tuple[Listed, Listed, list[str]]:
        """Return what DATA now says of an image, what its record should have, and the disputes."""
        base, ours, columns = old.listed or Listed(None, {}), Listed(old.label, old.meta), self._listing.columns
        # Only an empty cell takes a label away, and only the table that gave an image its columns takes those away.
        says_label = sample.label is not None or "label" in columns
        says_meta = bool(sample.meta) or (bool(columns) and self._matcher.is_own(old))

        def updated(earlier: Listed) -> Listed:
            return Listed(sample.label if says_label else earlier.label, sample.meta if says_meta else earlier.meta)

        if self._overwrite:
            return updated(base), self._as_now(updated(ours)), []
        return updated(base), *_three_way(self._as_now(base), ours, self._as_now(updated(base)))

    def _as_now(self, listed: Listed) -> Listed:
        """`Record.listed` keeps DATA's own word, since a former label may later be given to another class."""
        return listed._replace(label=self._present.get(listed.label, listed.label))

    def _conflict(self, path: str | None, words: str) -> None:
        self.changes.conflicts.append(f"{path} {words}.")

    def _detach(self, record: Record, keeps_id: bool = True) -> None:
        """Part the photograph that a person added from the file that it was once the same as."""
        alone = replace(record, path=None, listed=None, source=None, stamp=None)
        self._edits.append(_Step(record, alone if keeps_id else replace(alone, id=Path(str(record.picture)).stem[:16])))

    def _name_new_records(self) -> None:
        """Give an id to each new image that DATA gives none."""
        taken = {step.new.id for step in [*self._unembedded.values(), *self._edits]}
        unnamed = [(step, _candidate_ids(str(step.new.path))) for step in self._unembedded.values() if not step.new.id]
        while unnamed:
            for step, candidates in unnamed:
                step.new = replace(step.new, id=next(id for id in candidates if id not in taken))
                taken.add(step.new.id)
            in_use = {record.id for record in self._store.find("id", [step.new.id for step, _ in unnamed])}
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
        for record in _plainly_deleted(self._store, self._listing, self._matcher):
            is_corrected = record.listed and self._as_now(record.listed) != (record.label, record.meta)
            is_corrected = is_corrected and (self._label is None or record.label != self._label)
            if record.picture:
                self._conflict(record.path, "has gone from DATA, but a person added it, so it stays")
                self._detach(record)
            elif is_corrected and not self._overwrite:
                self._conflict(record.path, "has gone from DATA, but a person corrected it, so it stays")
            else:
                self._pruned.append(record)


def _plainly_deleted(store: Store, listing: Listing, matcher: _Matcher) -> list[Record]:
    """Return the images that were deleted from DATA, and warn of those that may only be out of reach."""
    is_folder = listing.root.is_dir()
    candidates = store.find("source", [replace(listing, root=Path(root)).name for root in matcher.roots])
    if is_folder:
        candidates += store.find("under", matcher.roots)
    unlisted = {record.id: record for record in candidates if record.id not in matcher.claimed and not record.removed}
    # Where a table's files are missing, its rows may not have been read as the paths that the index has.
    trusts_rows = listing.vectors is not None or all(matcher.stamps.values())

    deleted, out_of_reach, in_missing_folders = [], defaultdict(list), []
    for record in unlisted.values():
        file = file_of(str(record.path))
        # A box exists only in the DATA that lists it, so it has gone even though its file is there.
        was_a_row = not is_folder or (box_of(str(record.path)) is not None and matcher.is_own(record))
        if was_a_row and (trusts_rows or record.has_file):
            deleted.append(record)
        elif record.has_file:
            continue
        elif obstacle := _obstacle_on_the_way_to(file):
            out_of_reach[obstacle].append(record)
        elif is_folder and not file.parent.exists():
            in_missing_folders.append(record)
        else:
            deleted.append(record)
    if len(in_missing_folders) > len(listing.samples):  # An unplugged disk can take its folder with it.
        folders = some(sorted({str(Path(str(record.path)).parent) for record in in_missing_folders}), 3)
        out_of_reach[f"most of DATA has gone, with the folders {folders}"] = in_missing_folders
    else:
        deleted += in_missing_folders
    for obstacle, records in out_of_reach.items():
        warn(
            f"Did not prune {len(records):,} images, since {obstacle}. That is how a disk looks when it is not "
            "mounted. If they really were deleted, use `kspd index remove`."
        )
    return deleted


def _obstacle_on_the_way_to(file: Path) -> str | None:
    """Say why a missing file may not have been deleted. It was if a folder above it is there, and has other things."""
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
