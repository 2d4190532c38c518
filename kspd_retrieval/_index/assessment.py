"""Measures how well an index recognises labelled queries, for `kspd index evaluate`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._console import say, some, warn
from .._data import Sample
from .._errors import KSPDError
from .answering import Answering, Request
from .calibration import Calibration
from .catalogue import Catalogue
from .labelled import Labelled
from .listing import Listing
from .naming import NEIGHBOURS
from .results import Result
from .store import Store

BINS = 10


class Reliability(NamedTuple):
    """The data of a reliability diagram. Each array has a value for each bin that has queries."""

    counts: np.ndarray
    mean_probabilities: np.ndarray
    accuracies: np.ndarray


def reliability(probabilities: np.ndarray, right: np.ndarray) -> Reliability:
    """Sort the queries into ten bins of equal width by their probability, and describe each bin."""
    bins = np.minimum((probabilities * BINS).astype(int), BINS - 1)
    counts = np.bincount(bins, minlength=BINS)
    probability_sums = np.bincount(bins, probabilities, BINS)
    right_counts = np.bincount(bins, right, BINS)
    filled = counts > 0
    counts = counts[filled]
    return Reliability(counts, probability_sums[filled] / counts, right_counts[filled] / counts)


def calibration_error(probabilities: np.ndarray, right: np.ndarray) -> float:
    """Return the expected calibration error: the mean gap between probability and accuracy."""
    bins = reliability(probabilities, right)
    gaps = np.abs(bins.mean_probabilities - bins.accuracies)
    return float(bins.counts @ gaps / bins.counts.sum())


@dataclass(frozen=True)
class Assessment:
    """Labelled queries, with the index's result for each.

    Attributes:
        in_index: For each query, whether the index has its class.
        skipped: How many images could not be read.
    """

    queries: Sequence[Sample]
    results: Sequence[Result]
    in_index: np.ndarray
    calibration: Calibration
    skipped: int

    @property
    def right(self) -> np.ndarray:
        pairs = zip(self.results, self.queries, strict=True)
        return np.array([result.label == query.label for result, query in pairs])

    @property
    def probabilities(self) -> np.ndarray:
        return np.array([result.probability for result in self.results])

    @property
    def answered(self) -> np.ndarray:
        return np.array([result.known for result in self.results])

    def by_class(self) -> dict[str, list[bool]]:
        """Return for each class of the index whether its queries were right, worst class first."""
        outcomes = defaultdict(list)
        right = self.right.tolist()
        for query, is_right, in_index in zip(self.queries, right, self.in_index, strict=True):
            if in_index:
                outcomes[str(query.label)].append(is_right)
        labels = sorted(outcomes, key=lambda label: (np.mean(outcomes[label]), label))
        return {label: outcomes[label] for label in labels}

    def metrics(self) -> dict[str, Any]:
        """Return the figures that `Index.evaluate` lists."""
        from sklearn.metrics import roc_auc_score

        right = self.right
        probabilities = self.probabilities
        answered = self.answered
        unknown_auroc = None
        if not self.in_index.all():
            unknown_auroc = float(roc_auc_score(self.in_index, probabilities))
        per_class = {label: float(np.mean(outcomes)) for label, outcomes in self.by_class().items()}
        return {
            "top1": float(right[self.in_index].mean()),
            "unknown_auroc": unknown_auroc,
            "calibration_error": calibration_error(probabilities, right),
            "answered": float(answered.mean()),
            "precision": float(right[answered].mean()) if answered.any() else None,
            "queries": len(right),
            "unknown": int((~self.in_index).sum()),
            "skipped": self.skipped,
            "per_class": per_class,
        }


def require_known(catalogue: Catalogue, images: Labelled, listing: Listing) -> np.ndarray:
    """Return `images.known_to(catalogue)`. Raises if the index has none of the images' classes."""
    known = images.known_to(catalogue)
    if not known.any():
        query_labels = some(sorted(set(images.labels)), 3)
        index_labels = some(sorted(catalogue.values_of("label")), 3) or "none"
        raise KSPDError(
            f"The index has no other image of any label in {listing.root} ({query_labels}). "
            f"Its own labels are: {index_labels}. "
            "Give images of its classes, with the labels spelled alike."
        )
    return known


def assess(store: Store, listing: Listing) -> Assessment:
    """Answer each labelled image of the listing. One that is in the index cannot match itself."""

    def work(catalogue: Catalogue) -> Assessment:
        images = Labelled.embed(catalogue, listing, store.runner)
        in_index = require_known(catalogue, images, listing)
        if in_index.all() and catalogue.count_classes() == 1:
            raise KSPDError(
                "The index has one class, and every query belongs to it, so no answer could be "
                "wrong. Add other classes to the index or to the queries."
            )
        if stored_count := int((images.own_rows >= 0).sum()):
            say(
                f"Queries that are also in the index: {stored_count:,}. Such a query cannot match "
                "itself, but it is still easier than a new image."
            )
        calibration = store.selection(catalogue).calibration
        if calibration.origin == images.origin:
            warn(
                "The index was calibrated on these images, so its calibration error and its "
                "precision look better here than they would on new images."
            )
        answering = Answering(store, catalogue, Request(NEIGHBOURS))
        results = answering.to_vectors(images.vectors, images.own_rows)
        return Assessment(images.samples, results, in_index, calibration, images.skipped)

    return store.read(work)
