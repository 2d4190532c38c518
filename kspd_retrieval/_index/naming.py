"""Feeds recognition from a store: names queries by the class sums, and fits and keeps the calibration."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple, Self

import numpy as np

from .._console import warn
from .._recognition import (
    FEWEST_IMAGES,
    NEIGHBOURS,
    PRECISION,
    Calibration,
    Classifier,
    Neighbours,
    Shortlist,
    fit_damping,
)
from .model import trained_classes
from .records import Record
from .search import Request, search
from .store import Found, Store

# With more classes than this, only the classes of a query's nearest images are scored.
ALL_SCORED_UP_TO = 10_000
# The size of a batch: in scores if all classes are scored, and otherwise in queries.
_SCORES_AT_ONCE = 2**19
_QUERIES_AT_ONCE = 128
# The limits on a sample of the index's own images: in images, and in the values of their vectors.
_MOST_IMAGES = 2048
_MOST_VALUES = 2**24
# An index calibrates itself again when this share of its images has changed. A calibration on
# held-out images is better than the one that would replace it, so it is kept for longer.
_CHANGED_SHARE = 0.05
_CHANGED_SHARE_AFTER_HELD_OUT = 0.25


class Calibrated(NamedTuple):
    """An index's stored calibration. `generation` counts its calibrations, and `images` is how many it had."""

    calibration: Calibration | None
    generation: int
    images: int

    @classmethod
    def read(cls, store: Store) -> Self:
        document = store.documents("index", ["calibration"]).get("calibration")
        if document is None:
            return cls(None, 0, 0)
        stored = json.loads(document)
        return cls(Calibration(**stored["fields"]), stored["generation"], stored["count"])

    @property
    def precision(self) -> float:
        return self.calibration.precision if self.calibration else PRECISION

    @property
    def is_held_out(self) -> bool:
        return self.calibration is not None and self.calibration.source == "held-out images"

    def is_outdated(self, store: Store) -> bool:
        """Return whether the index first has labels, or has changed much since."""
        if self.calibration is None:
            return store.count_classes() > 0
        count = store.count()
        # An image that was pruned leaves no record, and shows only in the count.
        changed = max(store.count(self.generation), abs(count - self.images))
        return changed > count * (_CHANGED_SHARE_AFTER_HELD_OUT if self.is_held_out else _CHANGED_SHARE)


@dataclass(frozen=True)
class Namer:
    """Scores the classes of one state of a store. `classifier` is None if there are too many to score them all."""

    damping: np.ndarray
    classifier: Classifier | None
    class_count: int

    @classmethod
    def of(cls, store: Store, damping: np.ndarray) -> Self:
        count = store.count_classes()
        return cls(damping, Classifier(store.class_sums(), damping) if count <= ALL_SCORED_UP_TO else None, count)

    @classmethod
    def fitted(cls, store: Store) -> Self:
        """Return a namer whose damping is fitted to a sample of the store."""
        vectors = store.vectors([record.id for record in store.sample(_sample_size(store))])
        return cls.of(store, fit_damping(vectors) if len(vectors) else vectors)

    def shortlist(
        self, store: Store, vectors: np.ndarray, nearest: Found, own: Sequence[Record | None], is_filtered: bool = False
    ) -> Shortlist:
        """Return each query's best classes. A query's `own` image is left out of its class.

        Under a filter, only the classes of a query's neighbours may be named. The others still count against them.
        """
        labelled = {i: record for i, record in enumerate(own) if record and record.label is not None}
        own_vectors = store.vectors([record.id for record in labelled.values()])
        left_out = [
            (i, str(record.label), vector) for (i, record), vector in zip(labelled.items(), own_vectors, strict=True)
        ]

        size = max(64, _SCORES_AT_ONCE // max(1, self.class_count)) if self.classifier else _QUERIES_AT_ONCE
        parts = []
        for start in range(0, max(1, len(vectors)), size):
            batch = slice(start, start + size)
            neighbours = Neighbours(nearest.labels[batch], nearest.scores[batch])
            classifier = self.classifier
            if classifier is None:
                classifier = Classifier(store.class_sums(set(neighbours.labels.flat) - {None}), self.damping)
            in_batch = [(i - start, label, vector) for i, label, vector in left_out if start <= i < start + size]
            scores = classifier.scores(vectors[batch], neighbours, in_batch)
            if self.classifier is None:  # A query's answer must not depend on the others in its batch.
                scores[~classifier.among(neighbours)] = -np.inf
            parts.append(
                classifier.shortlist(scores, neighbours, classifier.among(neighbours) if is_filtered else None)
            )
        return Shortlist.joined(parts)

    def shortlist_of(self, store: Store, vectors: np.ndarray, own: Sequence[Record | None]) -> Shortlist:
        """Search for the queries' neighbours too."""
        _, nearest = search(store, vectors, Request(NEIGHBOURS), own)
        return self.shortlist(store, vectors, nearest, own)


class Recogniser(NamedTuple):
    """All that names a query in one state of a store."""

    namer: Namer
    calibration: Calibration

    @classmethod
    def read(cls, store: Store) -> Self:
        documents = store.documents("index", ["calibration", "damping"])
        if "calibration" not in documents:  # Until a writer stores one, each reader fits its own.
            return cls.on_own_images(store, PRECISION)
        damping = np.frombuffer(documents["damping"], "<f4").reshape(-1, store.state.settings.dim)
        return cls(Namer.of(store, damping), Calibration(**json.loads(documents["calibration"])["fields"]))

    @classmethod
    def on_own_images(cls, store: Store, precision: float) -> Self:
        """Fit a calibration on a sample of the index's own images, if there are enough."""
        sizes = store.class_sizes()
        if not sizes:
            return cls(
                Namer.of(store, np.empty((0, store.state.settings.dim), np.float32)), Calibration.unfitted(precision)
            )
        namer, wanted = Namer.fitted(store), _sample_size(store)
        # An image that is alone in its class cannot be recognised once it is left out.
        images = [record for record in store.sample(4 * wanted) if record.label and sizes.get(record.label, 0) > 1][
            :wanted
        ]
        if len(images) < FEWEST_IMAGES or len(sizes) < 2:
            return cls(namer, Calibration.unfitted(precision))
        shortlist = namer.shortlist_of(store, store.vectors([record.id for record in images]), images)
        labels, trained = [record.label for record in images], trained_classes(store)
        is_trained = np.array([label in trained for label in labels])
        return cls(namer, Calibration.on_own_images(shortlist, np.array(labels, object), is_trained, precision))

    def keep(self, store: Store, generation: int) -> None:
        """Store it, as the index's calibration number `generation`."""
        document = {"fields": asdict(self.calibration), "generation": generation, "count": store.count()}
        damping = self.namer.damping.astype("<f4").tobytes()
        store.put_documents("index", {"calibration": json.dumps(document).encode(), "damping": damping})

    def warn_if_unfitted(self) -> None:
        if self.calibration.source == "too few images":
            warn(
                f"The index has too few images to calibrate. It needs two classes, and {FEWEST_IMAGES} "
                "images in classes of two or more. Its probabilities are a rough guess until you add "
                "images, or run `kspd index calibrate` with held-out DATA."
            )


def _sample_size(store: Store) -> int:
    return min(_MOST_IMAGES, max(FEWEST_IMAGES, _MOST_VALUES // store.state.settings.dim))
