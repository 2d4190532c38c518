"""Keeps a record of each class's size and mean, so that no query has to read a whole class.

Milvus has no transactions and no counters, and several processes may write at once. So a writer
never adds to a class's record. It "settles" the class: it computes the record again from the
images, stores it, and repeats this until the images have not changed in between.

Before a writer changes a class's images, it stores a "note" with that label, and it deletes the
note once the class is settled. If the writer is killed, a later writer finds the note and settles
the class.
"""

import json
import time
import uuid
from collections.abc import Collection as Labels
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..class_sums import ClassSums
from .collection import Collection
from .layout import FACTS, HASH_RANGE, IMAGES, fact_record, fact_row, has_tag, tag

# The mean of a larger class is taken over a sample of about this many of its images.
MOST_AVERAGED = 4096
# The writer of an older note is assumed to have been killed.
ABANDONED_AFTER_SECONDS = 60
_LABELS_AT_ONCE = 256
_MAX_ROUNDS = 8

_IS_CLASS = has_tag([tag("class")])
_IS_NOTE = has_tag([tag("note")])


class _ClassMean(NamedTuple):
    size: int
    mean: np.ndarray


_Means = dict[str, _ClassMean]


def sampling_condition(condition: str, count: int, wanted: int) -> str:
    """Narrow a condition that `count` images meet, so that about `wanted` of them meet it.

    Rows are hashes, so the images with the lowest rows are a random sample.
    """
    if count <= wanted:
        return condition
    return f"{condition} and row < {HASH_RANGE * wanted // count}"


class ClassRecords:
    """One catalogue's access to the facts of the kinds "class" and "note".

    A class's record has its size in the field `details`, and its mean in `vector`. A note has the
    time at which it was written in `details`.
    """

    def __init__(self, collection: Collection, dim: int) -> None:
        self._collection = collection
        self._dim = dim
        self._writer_id = uuid.uuid4().hex
        self._notes: dict[int, str] = {}  # The labels that this writer must settle, by note's row.

    def __len__(self) -> int:
        return self._collection.count(FACTS, _IS_CLASS)

    def sizes(self) -> dict[str, int]:
        records = self._collection.query(FACTS, _IS_CLASS, ["label", "details"])
        return {record["label"]: json.loads(record["details"]) for record in records}

    def read(self, labels: Labels[str] | None) -> ClassSums:
        """Return the sums of these classes, or of all. Labels without images are left out."""
        fields = ["label", "details", "vector"]
        if labels is None:
            records = self._collection.query(FACTS, _IS_CLASS, fields, self._dim)
        else:
            rows = [fact_row("class", label) for label in labels]
            records = self._collection.get(FACTS, rows, fields, self._dim)
        records.sort(key=lambda record: record["label"])
        counts = np.array([json.loads(record["details"]) for record in records], np.int64)
        means = np.array([record["vector"] for record in records], np.float32)
        totals = means.reshape(len(records), self._dim) * counts[:, None].astype(np.float32)
        return ClassSums([record["label"] for record in records], counts, totals)

    def note(self, labels: Labels[str]) -> None:
        """Store a note for each class. Call this before the classes' images are changed."""
        zeros = np.zeros(self._dim)
        notes = []
        for label in labels:
            notes.append(fact_record("note", [self._writer_id, label], time.time(), zeros, label))
        self._collection.upsert(FACTS, notes)
        self._notes |= {note["row"]: note["label"] for note in notes}

    def adopt_notes(self, limit: int | None, any_age: bool) -> None:
        """Take over other writers' notes, so that `settle` updates their classes too.

        Args:
            limit: How many notes to look at, or None for all.
            any_age: Also take recent notes. Their writers may still be running, which does no harm.
        """
        for note in self._collection.query(FACTS, _IS_NOTE, ["label", "details"], limit=limit):
            if any_age or time.time() - json.loads(note["details"]) > ABANDONED_AFTER_SECONDS:
                self._notes[note["row"]] = note["label"]

    def settle(self) -> bool:
        """Bring the noted classes up to date, and return whether there were any."""
        labels = sorted(set(self._notes.values()))
        for start in range(0, len(labels), _LABELS_AT_ONCE):
            self._settle_batch(labels[start : start + _LABELS_AT_ONCE])
        self._collection.delete(FACTS, self._notes)
        self._notes = {}
        return bool(labels)

    def _settle_batch(self, labels: Sequence[str]) -> None:
        means = self._measure(labels)
        # It is safe to give up, since a writer that keeps changing the images settles them too.
        for _ in range(_MAX_ROUNDS):
            self._store(labels, means)
            latest = self._measure(labels)
            if _are_equal(means, latest):
                return
            means = latest

    def _store(self, labels: Sequence[str], means: _Means) -> None:
        """Store `means`, and delete the records of the other `labels`, which have no images."""
        records = []
        for label, (size, mean) in means.items():
            records.append(fact_record("class", [label], size, mean, label))
        self._collection.upsert(FACTS, records)
        empty_rows = [fact_row("class", label) for label in labels if label not in means]
        self._collection.delete(FACTS, empty_rows)

    def _measure(self, labels: Sequence[str]) -> _Means:
        """Compute the classes' sizes and means from their images.

        The labels are halved until their images can be read at once, or one large class is left.
        """
        condition = has_tag(tag("label", label) for label in labels)
        count = self._collection.count(IMAGES, condition)
        is_too_many = count > MOST_AVERAGED
        if is_too_many and len(labels) > 1:
            middle = len(labels) // 2
            return self._measure(labels[:middle]) | self._measure(labels[middle:])

        sampled = sampling_condition(condition, count, MOST_AVERAGED)
        records = self._collection.query(IMAGES, sampled, ["label", "vector"], self._dim)
        images = ((record["label"], np.asarray(record["vector"])) for record in records)
        sums = ClassSums.of(images, self._dim)
        means = {}
        for label, read, total in zip(sums.labels, sums.counts.tolist(), sums.totals, strict=True):
            size = count if is_too_many else read
            means[label] = _ClassMean(size, total / read)
        return means


def _are_equal(first: _Means, second: _Means) -> bool:
    if first.keys() != second.keys():
        return False
    for label, (size, mean) in first.items():
        other = second[label]
        if size != other.size or not np.allclose(mean, other.mean, rtol=0, atol=1e-6):
            return False
    return True
