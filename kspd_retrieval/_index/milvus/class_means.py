"""Caches each class's size and mean in the collection, so that no query has to read a whole class.

A writer marks a class as stale before it changes its images, and computes it again afterwards. A reader that meets a
stale class computes it for itself, so a killed writer leaves no wrong answer.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from ..._recognition import ClassSums
from ..records import label_tag, tag
from ..store import BATCH
from .client import Partition
from .schema import Entity, fact, fact_row, has_tag, revision_fact

MOST_AVERAGED = 4096  # After a small change to a larger class, its mean is taken over this many of its images.
_FEW_LABELS = 4
_UNKNOWN = "null"  # The size of a stale class.


@dataclass
class ClassMeans:
    """One reader's or writer's use of the cache. `marked` has the classes that it has made stale."""

    images: Partition
    facts: Partition
    marked: set[str] = field(default_factory=set)

    def sums(self, labels: Collection[str] | None) -> ClassSums:
        fresh, measured = self._read(labels, ["label", "details", "vector"])
        counts = np.array([int(entity["details"]) for entity in fresh], np.int64)
        cached = ClassSums(
            [entity["label"] for entity in fresh], counts, self.facts.vectors_in(fresh) * counts[:, None]
        )
        return ClassSums.joined([cached, measured])

    def sizes(self) -> dict[str, int]:
        fresh, measured = self._read(None, ["label", "details"])
        sizes = dict(zip(measured.labels, measured.counts.tolist(), strict=True))
        return sizes | {entity["label"]: int(entity["details"]) for entity in fresh}

    def count(self) -> int:
        return self.facts.count(has_tag([tag("class")])) + len(self._measure(self.stale()).labels)

    def stale(self) -> set[str]:
        return {entity["label"] for entity in self.facts.scan(has_tag([tag("stale")]), ["label"])}

    def mark_stale(self, labels: Iterable[str]) -> None:
        stale, dim = set(filter(None, labels)), self.facts.dim
        marks = [fact("class", [label], None, dim, label=label, tags=[tag("stale")]) for label in stale]
        self.facts.upsert([*marks, revision_fact(dim)])
        self.marked |= stale

    def refresh(self, beside_others: bool = True) -> None:
        """Compute the stale classes again, whoever marked them.

        Beside other writers it then checks what it stored, so that an old mean cannot stay on top of a newer one.
        """
        labels, dim = self.marked | self.stale(), self.facts.dim
        stored, sums = None, self._measure(labels)
        while stored is None or not _are_equal(stored, sums):
            self.facts.delete(fact_row("class", label) for label in labels - set(sums.labels))
            fresh = [
                fact("class", [label], count, dim, label=label, vector=total / count)
                for label, count, total in zip(sums.labels, sums.counts.tolist(), sums.totals, strict=True)
            ]
            self.facts.upsert([*fresh, revision_fact(dim)])
            stored, sums = sums, self._measure(labels) if beside_others else sums

    def _read(self, labels: Collection[str] | None, fields: list[str]) -> tuple[list[Entity], ClassSums]:
        """Return the entities of the classes that are fresh, and the sums of those that are stale."""
        if labels is None:
            found = list(self.facts.scan(has_tag([tag("class"), tag("stale")]), fields))
        else:
            found = list(self.facts.get((fact_row("class", label) for label in labels), fields).values())
        stale = {entity["label"] for entity in found if entity["details"] == _UNKNOWN}
        return [entity for entity in found if entity["label"] not in stale], self._measure(stale)

    def _measure(self, labels: Collection[str]) -> ClassSums:
        """Sum these classes from their images."""
        if len(labels) <= _FEW_LABELS:
            return ClassSums.joined([self._sum([]), *map(self._measure_one, labels)])
        condition = has_tag(map(label_tag, labels)) if len(labels) <= BATCH else ""
        images = (image for image in self.images.scan(condition, ["label", "vector"]) if image["label"] in labels)
        sums = self._sum([])
        while batch := list(islice(images, 8 * BATCH)):
            sums = ClassSums.joined([sums, self._sum(batch)])
        return sums

    def _measure_one(self, label: str) -> ClassSums:
        condition = has_tag([label_tag(label)])
        sums = self._sum(list(islice(self.images.scan(condition, ["label", "vector"]), MOST_AVERAGED)))
        if sums.counts.sum() < MOST_AVERAGED:
            return sums
        count = self.images.count(condition)
        return ClassSums([label], np.array([count]), sums.totals * (count / MOST_AVERAGED))

    def _sum(self, images: list[Entity]) -> ClassSums:
        return ClassSums.of([image["label"] for image in images], self.images.vectors_in(images))


def _are_equal(first: ClassSums, second: ClassSums) -> bool:
    is_same_size = first.labels == second.labels and np.array_equal(first.counts, second.counts)
    return is_same_size and np.allclose(first.totals, second.totals, rtol=1e-5, atol=1e-6)
