"""Feeds recognition from a store: names queries by the class sums, under the calibration that the store keeps."""

import copy
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._data import is_catalogue
from .._recognition import (
    FEWEST_IMAGES,
    PRECISION,
    SHORTLIST,
    Calibration,
    Classifier,
    ClassSums,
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
# images of a held-out calibration, which therefore cannot be computed again, and is kept for longer. So is one with
# keypoints, since those take seconds.
_CHANGED_SHARE = 0.05
_CHANGED_SHARE_IF_COSTLY = 0.25


_SAMPLED, _MOST_SAMPLED = "sampled queries", 2048


def sampled_queries(store: Store) -> list[str]:
    """Return the digests of the images that were a random sample of the queries. A new model has learned them."""
    return list(json.loads(store.documents("index", [_SAMPLED]).get(_SAMPLED, b"[]")))


def add_sampled_queries(store: Store, digests: Sequence[str]) -> None:
    latest = list(dict.fromkeys([*sampled_queries(store), *digests]))[-_MOST_SAMPLED:]
    store.put_documents("index", {_SAMPLED: json.dumps(latest).encode()})


class Calibrated(NamedTuple):
    """When an index was calibrated. `generation` counts its calibrations, and `images` is how many it then had."""

    generation: int = 0
    images: int = 0
    precision: float = PRECISION
    is_held_out: bool = False
    is_of_earlier_format: bool = False
    verifies: bool = False
    sampled: int = 0

    @classmethod
    def read(cls, store: Store) -> Self:
        document = store.documents("index", ["calibration"]).get("calibration")
        if document is None:
            return cls()
        stored = json.loads(document)
        fields = stored["fields"]
        is_held_out = fields["source"] == "held-out images"
        kind = is_held_out, "adjustments" in fields, bool(fields.get("verified"))
        return cls(stored["generation"], stored["count"], fields["precision"], *kind, stored.get("sampled", 0))

    def is_outdated(self, store: Store) -> bool:
        """Return whether the index first has labels, or has changed much since."""
        if not self.generation:
            return store.count_classes() > 0
        if not self.is_held_out and len(sampled_queries(store)) >= max(FEWEST_IMAGES, 1.25 * self.sampled):
            return True
        count = store.count()
        # An image that was pruned leaves no record, and shows only in the count.
        changed = max(store.count(self.generation), abs(count - self.images))
        lacks_images = self.is_held_out and self.is_of_earlier_format
        return changed > count * (_CHANGED_SHARE_IF_COSTLY if lacks_images or self.verifies else _CHANGED_SHARE)


def stored_calibration(store: Store) -> Calibration | None:
    documents = store.documents("index", ["calibration", "damping"])
    if "calibration" not in documents:
        return None
    fields = json.loads(documents["calibration"])["fields"]
    if "adjustments" in fields:
        damping = np.frombuffer(documents["damping"], "<f4").reshape(-1, store.state.settings.dim)
        return Calibration(rule=DampedRule(damping=damping, adjustments=tuple(fields.pop("adjustments"))), **fields)
    return _parsed(fields)


def _parsed(fields: dict[str, Any]) -> Calibration:
    centre, verified = fields.pop("centre"), fields.pop("verified", None)
    centre = centre and np.array(centre, np.float32)
    rule = Rule(fields.pop("sharpness"), tuple(fields.pop("biases")), centre, fields.pop("trust", 0.0))
    expected = Expected.parse(fields.pop("expected"))
    return Calibration(rule=rule, expected=expected, verified=verified and _parsed(verified), **fields)


def _fields_of(calibration: Calibration) -> dict[str, Any]:
    rule = calibration.rule
    fields = {name: getattr(calibration, name) for name in ("source", "precision", "threshold", "origin", "tried_at")}
    fields |= {"sharpness": rule.sharpness, "biases": rule.biases, "trust": rule.trust}
    fields["expected"] = calibration.expected.summary()
    fields["centre"] = None if rule.centre is None else rule.centre.tolist()
    return fields | {"verified": calibration.verified and _fields_of(calibration.verified)}


def keep_calibration(store: Store, calibration: Calibration, generation: int) -> None:
    document = {"fields": _fields_of(calibration), "generation": generation, "count": store.count()}
    document["sampled"] = len(sampled_queries(store))
    store.put_documents("index", {"calibration": json.dumps(document).encode(), "damping": None})


def shares_of_classes(store: Store, records: Sequence[Record]) -> np.ndarray:
    """Return what each image adds to its class's sum: its vector, and the shift that its synthetic views give."""
    vectors = store.vectors([record.id for record in records]).copy()
    shifts = store.documents("views", {record.digest for record in records if record.digest}) if records else {}
    for i, record in enumerate(records if shifts else ()):
        if record.digest in shifts:
            vectors[i] += np.frombuffer(shifts[record.digest], "<f4")
    return vectors


def _shifts_of_classes(store: Store) -> dict[str, np.ndarray]:
    documents, shifts = store.documents("views"), dict[str, np.ndarray]()
    for record in store.find("digest", documents):
        if record.label is not None and not record.removed:
            shifts[record.label] = np.frombuffer(documents[str(record.digest)], "<f4") + shifts.get(record.label, 0)
    return shifts


def studio_pictures(store: Store) -> dict[str | None, list[str]]:
    """Return the ids of each class's studio pictures. In a photograph, the background would count as the object."""
    by_class = defaultdict(list)
    for record in store.find("digest", store.documents("studio")):
        if not record.removed:
            by_class[record.label].append(record.id)
    return dict(by_class)


def leaving_out(store: Store, own: Sequence[Record | None]) -> list[LeftOut]:
    """Keep each query from being compared with its `own` image."""
    labelled = {i: record for i, record in enumerate(own) if record and record.label is not None}
    vectors = shares_of_classes(store, list(labelled.values()))
    return [LeftOut(i, str(record.label), 1, v) for (i, record), v in zip(labelled.items(), vectors, strict=True)]


class Namer:
    """Scores the classes of one state of a store.

    Attributes:
        learned: The classes that the head was fitted to.
        peers: The classes that are scored as those are. In a catalogue, synthetic views put an added class on a par.
    """

    def __init__(self, store: Store, rule: Rule) -> None:
        self._rule, self._class_count = rule, store.count_classes()
        self._shifts = _shifts_of_classes(store)
        self.learned = self.peers = learned_classes(store)
        if self._shifts and is_catalogue(store.count(), self._class_count):
            self.peers = self.learned.union(self._shifts)
        self._sums = self._shifted(store.class_sums()) if self._class_count <= ALL_SCORED_UP_TO else None
        self._of_all = Classifier(self._sums, rule, self.peers) if self._sums else None

    def _shifted(self, sums: ClassSums) -> ClassSums:
        totals = sums.totals.copy()
        for i, label in enumerate(sums.labels if self._shifts else ()):
            totals[i] += self._shifts.get(label, 0)
        return replace(sums, totals=totals)

    def under(self, rule: Rule) -> Self:
        """Return a namer of the same state with another rule."""
        namer = copy.copy(self)
        namer._rule, namer._of_all = rule, Classifier(self._sums, rule, self.peers) if self._sums else None
        return namer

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
                classifier = Classifier(self._shifted(sums), self._rule, self.peers)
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
    verified_namer: Namer
    calibration: Calibration
    studio: Mapping[str | None, list[str]]

    @classmethod
    def of(cls, store: Store, calibration: Calibration) -> Self:
        namer = Namer(store, calibration.rule)
        if not calibration.verified:
            return cls(namer, namer, calibration, {})
        return cls(namer, namer.under(calibration.verified.rule), calibration, studio_pictures(store))
