"""Each class's size and mean, kept beside the images so that no query reads a whole class.

Milvus has no transactions and no counters, and several processes may write at once. So a class's record is never
adjusted. A writer works it out again from the images, stores it, and repeats that until nothing has changed meanwhile.
Before it changes a class's images it leaves a note, by which a later writer knows what a dead one left undone.
"""

import json
import time
import uuid
from collections.abc import Collection as Labels
from collections.abc import Sequence

import numpy as np

from ..class_sums import ClassSums
from .collection import Collection
from .layout import FACTS, IMAGES, ROWS, fact_record, fact_row, has_tag, tag

# A larger class's mean is taken over about this many of its images.
MOST_AVERAGED = 4096
ABANDONED_AFTER_SECONDS = 60
_LABELS_AT_ONCE, _ROUNDS = 256, 8

Means = dict[str, tuple[int, np.ndarray]]
"""For each label, its count of images and their mean."""


def random_part(condition: str, count: int, wanted: int) -> str:
    """A condition that about `wanted` of those `count` images meet. Rows are hashes, so the lowest are a sample."""
    return condition if count <= wanted else f"{condition} and row < {ROWS * wanted // count}"


class ClassRecords:
    """One reader's or one writer's view of them."""

    def __init__(self, collection: Collection, dim: int) -> None:
        self._collection, self._dim = collection, dim
        self._writer = uuid.uuid4().hex
        self._notes: dict[int, str] = {}

    def __len__(self) -> int:
        return self._collection.count(FACTS, has_tag([tag("class")]))

    def sizes(self) -> dict[str, int]:
        records = self._collection.query(FACTS, has_tag([tag("class")]), ["label", "details"])
        return {record["label"]: json.loads(record["details"]) for record in records}

    def read(self, labels: Labels[str] | None) -> ClassSums:
        fields = ["label", "details", "vector"]
        if labels is None:
            records = self._collection.query(FACTS, has_tag([tag("class")]), fields, self._dim)
        else:
            records = self._collection.get(FACTS, [fact_row("class", label) for label in labels], fields, self._dim)
        records.sort(key=lambda record: record["label"])
        counts = np.array([json.loads(record["details"]) for record in records], np.int64)
        means = np.array([record["vector"] for record in records], np.float32).reshape(len(records), self._dim)
        return ClassSums([record["label"] for record in records], counts, means * counts[:, None].astype(np.float32))

    def note(self, labels: Labels[str]) -> None:
        """Call this before the images of these classes change."""
        zeros = np.zeros(self._dim)
        notes = [fact_record("note", [self._writer, label], time.time(), zeros, label) for label in labels]
        self._collection.upsert(FACTS, notes)
        self._notes |= {note["row"]: note["label"] for note in notes}

    def adopt_notes(self, limit: int | None, any_age: bool) -> None:
        """Take on the work of writers that seem to have died. Doing that of a living one does no harm."""
        for note in self._collection.query(FACTS, has_tag([tag("note")]), ["label", "details"], limit=limit):
            if any_age or time.time() - json.loads(note["details"]) > ABANDONED_AFTER_SECONDS:
                self._notes[note["row"]] = note["label"]

    def settle(self) -> bool:
        """Bring the noted classes up to date, and return whether there were any."""
        labels = sorted(set(self._notes.values()))
        for start in range(0, len(labels), _LABELS_AT_ONCE):
            self._settle(labels[start : start + _LABELS_AT_ONCE])
        self._collection.delete(FACTS, self._notes)
        self._notes = {}
        return bool(labels)

    def _settle(self, labels: Sequence[str]) -> None:
        means = self._measure(labels)
        for _ in range(_ROUNDS):  # If they go on changing, the writer that changes them comes here too.
            records = [fact_record("class", [label], count, mean, label) for label, (count, mean) in means.items()]
            self._collection.upsert(FACTS, records)
            self._collection.delete(FACTS, [fact_row("class", label) for label in labels if label not in means])
            stored, means = means, self._measure(labels)
            if stored.keys() == means.keys() and all(_same(stored[label], means[label]) for label in means):
                return

    def _measure(self, labels: Sequence[str]) -> Means:
        """From the images themselves. Small classes are read many at a time."""
        condition = has_tag(tag("label", label) for label in labels)
        count = self._collection.count(IMAGES, condition)
        if count > MOST_AVERAGED and len(labels) > 1:
            return self._measure(labels[: len(labels) // 2]) | self._measure(labels[len(labels) // 2 :])
        sampled = random_part(condition, count, MOST_AVERAGED)
        records = self._collection.query(IMAGES, sampled, ["label", "vector"], self._dim)
        sums = ClassSums.of(((record["label"], np.asarray(record["vector"])) for record in records), self._dim)
        return {
            label: (count if count > MOST_AVERAGED else size, total / size)
            for label, size, total in zip(sums.labels, sums.counts.tolist(), sums.totals, strict=True)
        }


def _same(first: tuple[int, np.ndarray], second: tuple[int, np.ndarray]) -> bool:
    return first[0] == second[0] and np.allclose(first[1], second[1], rtol=0, atol=1e-6)
