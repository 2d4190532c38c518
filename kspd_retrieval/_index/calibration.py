"""From the classes' scores to probabilities, and to the choice between answering and not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from .naming import Shortlist
from .results import Candidate, Match, Result

PRECISION = 0.9
CANDIDATES = 5
# How far an index's sharpness (as a logarithm) and doubt are expected to lie from 1 and 0.
_SPREADS = np.array([0.3, 1.5])

Source = Literal["held-out images", "own images", "too few images"]


@dataclass(frozen=True)
class Outcomes:
    """Queries whose answers are known to be `right` or not. Each counts as `weights` queries in a fit."""

    shortlist: Shortlist
    right: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Calibration:
    """What the catalogue records.

    Attributes:
        source: What it was fitted on.
        precision: The share of the answers that should be right.
        threshold: The least probability that counts as an answer.
        sharpness: Multiplies every score.
        doubt: Is added to the score of "none of the classes".
    """

    source: Source
    precision: float
    threshold: float
    sharpness: float = 1.0
    doubt: float = 0.0

    @classmethod
    def unfitted(cls, precision: float) -> Self:
        """If the probabilities are spread evenly, those above this threshold have the mean `precision`."""
        return cls("too few images", precision, max(2 * precision - 1, min(0.5, precision)))

    @classmethod
    def fit(cls, outcomes: Outcomes, source: Source, precision: float) -> "Calibration":
        """The likeliest sharpness and doubt, given which answers were right."""
        from scipy.optimize import minimize

        start = replace(cls.unfitted(precision), source=source)

        def at(point: np.ndarray) -> Calibration:
            return replace(start, sharpness=float(np.exp(point[0])), doubt=float(point[1]))

        def loss(point: np.ndarray) -> float:
            best = at(point).probabilities(outcomes.shortlist)[:, 0]
            likelihoods = np.where(outcomes.right, best, 1 - best).clip(1e-6)
            return -outcomes.weights @ np.log(likelihoods) + np.square(point / _SPREADS).sum() / 2

        fitted = at(minimize(loss, np.zeros(2), bounds=[(-3, 3), (-30, 30)]).x)
        threshold = _threshold(fitted.probabilities(outcomes.shortlist)[:, 0], outcomes, precision)
        # An index's own images are easier than its queries will be, so they may only raise the threshold.
        lowest = min(0.5, precision) if source == "held-out images" else start.threshold
        return replace(fitted, threshold=max(lowest, threshold))

    def summary(self) -> dict[str, Any]:
        return {"calibrated_on": self.source, "precision": self.precision, "threshold": self.threshold}

    def _odds(self, shortlist: Shortlist) -> np.ndarray:
        """Of each class, and last of none, against the likeliest of them."""
        scores = self.sharpness * np.column_stack([shortlist.scores, shortlist.none + self.doubt])
        return np.exp(scores - scores.max(1, keepdims=True))

    def probabilities(self, shortlist: Shortlist) -> np.ndarray:
        """Of the shortlisted classes. What a row lacks of 1 is the probability of none."""
        odds = self._odds(shortlist)
        return odds[:, :-1] / odds.sum(1, keepdims=True)

    def results(self, matches: Sequence[list[Match]], shortlist: Shortlist) -> list[Result]:
        probabilities = self.probabilities(shortlist)
        confidences = probabilities[:, 0] / probabilities.sum(1).clip(np.finfo(float).tiny)
        columns = shortlist.labels[:, :CANDIDATES], probabilities[:, :CANDIDATES], confidences
        results = []
        for found, labels, chances, confidence in zip(matches, *(x.tolist() for x in columns), strict=True):
            candidates = [Candidate(*pair) for pair in zip(labels, chances, strict=True) if pair[0] is not None]
            results.append(Result(found, labels[0], confidence, chances[0], chances[0] >= self.threshold, candidates))
        return results


def _threshold(probabilities: np.ndarray, outcomes: Outcomes, precision: float) -> float:
    """The lowest at which the answers reach `precision`, both as they turned out and by their own probabilities.

    With `precision` itself as the threshold, calibrated answers always reach it.
    """
    order = np.argsort(-probabilities)
    weights, ranked = outcomes.weights[order], probabilities[order]
    found, expected = (np.cumsum(weights * right) / np.cumsum(weights) for right in (outcomes.right[order], ranked))
    (enough,) = np.nonzero(np.minimum(found, expected) >= precision)
    return float(ranked[enough[-1]]) if len(enough) else precision
