"""Feeds recognition from a store: names queries by the class sums, under the calibration that the store keeps."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .._recognition import (
    PRECISION,
    SHORTLIST,
    Calibration,
    Classifier,
    DampedRule,
    Expected,
    LeftOut,
    Neighbours,
    Rule,
    Shortlist,
)
from .model import learned_classes
from .records import Record
from .store import Found, Store

# With more classes than this, only the classes of a query's nearest images are scored.
ALL_SCORED_UP_TO = 10_000
# The size of a batch: in scores if all classes are scored, and otherwise in queries.
_SCORES_AT_ONCE = 2**19
_QUERIES_AT_ONCE = 128
# An index calibrates itself again when this share of its images has changed. An earlier format did not keep the
# images of a held-out calibration, which therefore cannot be computed again, and is kept for longer.
_CHANGED_SHARE = 0.05
_CHANGED_SHARE_WITHOUT_ITS_IMAGES = 0.25


class Calibrated(NamedTuple):
    """When an index was calibrated. `generation` counts its calibrations, and `images` is how many it then had."""

    generation: int = 0
    images: int = 0
    precision: float = PRECISION
    is_held_out: bool = False
    is_of_earlier_format: bool = False

    @classmethod
    def read(cls, store: Store) -> Self:
        document = store.documents("index", ["calibration"]).get("calibration")
        if document is None:
            return cls()
        stored = json.loads(document)
        fields = stored["fields"]
        is_held_out = fields["source"] == "held-out images"
        return cls(stored["generation"], stored["count"], fields["precision"], is_held_out, "adjustments" in fields)

    def is_outdated(self, store: Store) -> bool:
        """Return whether the index first has labels, or has changed much since."""
        if not self.generation:
            return store.count_classes() > 0
        count = store.count()
        # An image that was pruned leaves no record, and shows only in the count.
        changed = max(store.count(self.generation), abs(count - self.images))
        lacks_images = self.is_held_out and self.is_of_earlier_format
        return changed > count * (_CHANGED_SHARE_WITHOUT_ITS_IMAGES if lacks_images else _CHANGED_SHARE)


def stored_calibration(store: Store) -> Calibration | None:
    documents = store.documents("index", ["calibration", "damping"])
    if "calibration" not in documents:
        return None
    fields = json.loads(documents["calibration"])["fields"]
    if "adjustments" in fields:
        damping = np.frombuffer(documents["damping"], "<f4").reshape(-1, store.state.settings.dim)
        return Calibration(rule=DampedRule(damping=damping, adjustments=tuple(fields.pop("adjustments"))), **fields)
    centre = fields.pop("centre")
    rule = Rule(fields.pop("sharpness"), tuple(fields.pop("biases")), centre and np.array(centre, np.float32))
    return Calibration(rule=rule, expected=Expected.parse(fields.pop("expected")), **fields)


def keep_calibration(store: Store, calibration: Calibration, generation: int) -> None:
    rule = calibration.rule
    fields = {name: getattr(calibration, name) for name in ("source", "precision", "threshold", "origin")}
    fields |= {"sharpness": rule.sharpness, "biases": rule.biases, "expected": calibration.expected.summary()}
    fields["centre"] = None if rule.centre is None else rule.centre.tolist()
    document = {"fields": fields, "generation": generation, "count": store.count()}
    store.put_documents("index", {"calibration": json.dumps(document).encode(), "damping": None})


def leaving_out(store: Store, own: Sequence[Record | None]) -> list[LeftOut]:
    """Keep each query from being compared with its `own` image."""
    labelled = {i: record for i, record in enumerate(own) if record and record.label is not None}
    vectors = store.vectors([record.id for record in labelled.values()])
    return [LeftOut(i, str(record.label), 1, v) for (i, record), v in zip(labelled.items(), vectors, strict=True)]


class Namer:
    """Scores the classes of one state of a store."""

    def __init__(self, store: Store, rule: Rule) -> None:
        self._rule, self._class_count = rule, store.count_classes()
        self.learned = learned_classes(store)
        self._of_all = None
        if self._class_count <= ALL_SCORED_UP_TO:
            self._of_all = Classifier(store.class_sums(), rule, self.learned)

    def shortlist(
        self,
        store: Store,
        vectors: np.ndarray,
        nearest: Found,
        left_out: Sequence[LeftOut] = (),
        is_filtered: bool = False,
        length: int = SHORTLIST,
    ) -> Shortlist:
        """Return each query's best classes.

        Under a filter, only the classes of a query's neighbours may be named. The others still count against them.
        """
        size = max(64, _SCORES_AT_ONCE // max(1, self._class_count)) if self._of_all else _QUERIES_AT_ONCE
        parts = []
        for start in range(0, max(1, len(vectors)), size):
            batch = slice(start, start + size)
            neighbours = Neighbours(nearest.labels[batch], nearest.scores[batch])
            classifier = self._of_all
            if classifier is None:
                sums = store.class_sums(set(neighbours.labels.flat) - {None})
                classifier = Classifier(sums, self._rule, self.learned)
            in_batch = [
                each._replace(query=each.query - start) for each in left_out if start <= each.query < batch.stop
            ]
            scores = classifier.scores(vectors[batch], neighbours, in_batch)
            if self._of_all is None:  # A query's answer must not depend on the others in its batch.
                scores[~classifier.among(neighbours)] = -np.inf
            allowed = classifier.among(neighbours) if is_filtered else None
            parts.append(classifier.shortlist(scores, length, neighbours, allowed))
        return Shortlist.joined(parts)


class Recogniser(NamedTuple):
    """All that names a query in one state of a store."""

    namer: Namer
    calibration: Calibration
