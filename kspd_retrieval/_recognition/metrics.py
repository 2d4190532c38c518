"""Measures answers to labelled queries, of which some may show classes that the index lacks."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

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
class Answers:
    """What became of labelled queries. Each array is (queries,).

    Attributes:
        labels: The true classes.
        in_index: Whether the index has the query's class.
        right: Whether the best class was the true one.
        probabilities: The probability of the best class.
        answered: Whether the query was not called unknown.
    """

    labels: np.ndarray
    in_index: np.ndarray
    right: np.ndarray
    probabilities: np.ndarray
    answered: np.ndarray

    def by_class(self) -> dict[str, list[bool]]:
        """Return for each class of the index whether its queries were right, worst class first."""
        outcomes = defaultdict(list)
        for label, is_right in zip(self.labels[self.in_index], self.right[self.in_index].tolist(), strict=True):
            outcomes[label].append(is_right)
        labels = sorted(outcomes, key=lambda label: (np.mean(outcomes[label]), label))
        return {label: outcomes[label] for label in labels}

    def metrics(self) -> dict[str, Any]:
        from sklearn.metrics import roc_auc_score

        right, probabilities, answered = self.right, self.probabilities, self.answered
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
            "per_class": per_class,
        }
