"""Measuring an index as it stands, on labelled queries."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._console import say, some, warn
from .._data import Sample
from .._errors import KSPDError
from .answering import Answering, Request
from .calibration import Calibration
from .catalogue import Catalogue
from .items import Listing
from .labelled import Labelled
from .naming import NEIGHBOURS
from .results import Result
from .store import Store

BINS = 10


def reliability(probabilities: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each tenth of the probabilities' range that has queries: their count, mean probability and share right."""
    bins = np.minimum((probabilities * BINS).astype(int), BINS - 1)
    counts, claimed, found = (np.bincount(bins, weights, BINS) for weights in (None, probabilities, right))
    filled = counts > 0
    return counts[filled], claimed[filled] / counts[filled], found[filled] / counts[filled]


def calibration_error(probabilities: np.ndarray, right: np.ndarray) -> float:
    counts, claimed, found = reliability(probabilities, right)
    return float(counts @ np.abs(claimed - found) / counts.sum())


@dataclass(frozen=True)
class Assessment:
    """`in_index` says for each query whether the index has its class."""

    queries: Sequence[Sample]
    results: Sequence[Result]
    in_index: np.ndarray
    calibration: Calibration
    skipped: int

    @property
    def right(self) -> np.ndarray:
        return np.array([r.label == query.label for r, query in zip(self.results, self.queries, strict=True)])

    @property
    def probabilities(self) -> np.ndarray:
        return np.array([result.probability for result in self.results])

    @property
    def answered(self) -> np.ndarray:
        return np.array([result.known for result in self.results])

    def by_class(self) -> dict[str, list[bool]]:
        """Whether each query was named rightly, for the classes that the index has, from the worst to the best."""
        outcomes = defaultdict(list)
        for query, right, counts in zip(self.queries, self.right.tolist(), self.in_index, strict=True):
            if counts:
                outcomes[str(query.label)].append(right)
        return dict(sorted(outcomes.items(), key=lambda pair: (np.mean(pair[1]), pair[0])))

    def metrics(self) -> dict[str, Any]:
        from sklearn.metrics import roc_auc_score

        right, probabilities, in_index, answered = self.right, self.probabilities, self.in_index, self.answered
        return {
            "top1": float(right[in_index].mean()),
            "unknown_auroc": None if in_index.all() else float(roc_auc_score(in_index, probabilities)),
            "calibration_error": calibration_error(probabilities, right),
            "answered": float(answered.mean()),
            "precision": float(right[answered].mean()) if answered.any() else None,
            "queries": len(right),
            "unknown": int((~in_index).sum()),
            "skipped": self.skipped,
            "per_class": {label: float(np.mean(outcomes)) for label, outcomes in self.by_class().items()},
        }


def require_known(catalogue: Catalogue, images: Labelled, listing: Listing) -> np.ndarray:
    """Returns `images.known_to(catalogue)`, which must be true of some."""
    if not (known := images.known_to(catalogue)).any():
        theirs, ours = some(sorted(set(images.labels)), 3), some(sorted(catalogue.values_of("label")), 3) or "none"
        raise KSPDError(
            f"The index has no other image of any label in {listing.root} ({theirs}). Its own labels are: {ours}. "
            "Give images of its classes, with the labels spelled alike."
        )
    return known


def assess(store: Store, listing: Listing) -> Assessment:
    def work(catalogue: Catalogue) -> Assessment:
        images = Labelled.embed(catalogue, listing, store.runner)
        in_index = require_known(catalogue, images, listing)
        if in_index.all() and catalogue.count_classes() == 1:
            raise KSPDError(
                "The index has one class, and every query is of it, so no answer could be wrong. Add others."
            )
        if stored := int((images.own_rows >= 0).sum()):
            say(f"{stored:,} of the queries are in the index. Each leaves itself out, but new images would be harder.")
        if (calibration := store.selection(catalogue).calibration).origin == images.origin:
            warn("The index was calibrated on these images, which flatters its calibration error and its precision.")
        results = Answering(store, catalogue, Request(NEIGHBOURS)).to_vectors(images.vectors, images.own_rows)
        return Assessment(images.samples, results, in_index, calibration, images.skipped)

    return store.read(work)
