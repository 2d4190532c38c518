"""Turns the classes' scores into probabilities, and decides whether a query counts as known.

This module has the mathematics. `calibrating.py` chooses the images to fit it on, and the time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np

from .naming import CROWDING, NONE, Shortlist
from .results import Candidate, Match, Result, many

PRECISION = 0.9  # The default share of the answers that should be right.
CANDIDATES = 5  # How many classes a result lists.

# A fit draws each of the five `Calibration.adjustments` towards 0, by a normal prior with these
# standard deviations. An index's own images are unlike real queries, so they fit only the offset.
_PRIOR_DEVIATIONS = {
    "held-out images": np.array([0.3, 0.5, 1.5, 5.0, 2.0]),
    "own images": np.array([0, 0, 1.5, 0, 0]),
}
# The two slopes among the adjustments have no effect at these typical values.
_USUAL_CROWDING = 0.4
_USUAL_SMALLNESS = 0.3

Source = Literal["held-out images", "own images", "too few images"]


@dataclass(frozen=True)
class Outcomes:
    """The answers to labelled queries, on which a calibration is fitted.

    Attributes:
        right: Whether each query's best class was right, (queries,). It may lie between 0 and 1.
        weights: How much each query counts in the fit, (queries,).
    """

    shortlist: Shortlist
    right: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class Calibration:
    """How an index turns scores into probabilities. The catalogue stores these fields.

    Attributes:
        source: What it was fitted on.
        precision: The share of the answers that should be right.
        threshold: The lowest probability at which a result is `known`.
        adjustments: Five numbers. The first two are the logarithms of the softmax's sharpness,
            among the classes and against "none of the classes". The others change the score of
            "none": an offset, a slope in the crowding, and a slope in 1/√n, where n is the size of
            the best class. With all zeros, the scores are used as log odds unchanged.
        origin: The DATA and the split of the held-out images, if it was fitted on any.
    """

    source: Source
    precision: float
    threshold: float
    adjustments: Sequence[float] = (0.0,) * 5
    origin: str | None = None

    @classmethod
    def unfitted(cls, precision: float) -> Self:
        """Return the calibration with no adjustments, for an index with too few images to fit."""
        # If the probabilities are spread evenly, those above 2p - 1 have the mean p.
        threshold = max(2 * precision - 1, _lowest_threshold(precision))
        return cls("too few images", precision, threshold)

    @classmethod
    def fit(cls, outcomes: Outcomes, source: Source, precision: float) -> Self:
        """Fit the most probable adjustments, given their prior and which answers were right."""
        from scipy.optimize import minimize

        start = replace(cls.unfitted(precision), source=source)
        deviations = _PRIOR_DEVIATIONS[source]

        def loss(steps: np.ndarray) -> float:
            """The negative log posterior. `steps` is the adjustments in standard deviations."""
            tried = replace(start, adjustments=steps * deviations)
            best = tried.probabilities(outcomes.shortlist)[:, 0].clip(1e-9, 1 - 1e-9)
            right = outcomes.right
            log_likelihoods = right * np.log(best) + (1 - right) * np.log(1 - best)
            return steps @ steps / 2 - outcomes.weights @ log_likelihoods

        optimum = minimize(loss, np.zeros(len(deviations)), bounds=[(-10, 10)] * len(deviations))
        fitted = replace(start, adjustments=(optimum.x * deviations).tolist())
        if source == "own images":  # They are too unlike real queries to choose the threshold.
            return fitted
        best = fitted.probabilities(outcomes.shortlist)[:, 0]
        threshold = _threshold_for(precision, best, outcomes)
        return replace(fitted, threshold=max(_lowest_threshold(precision), threshold))

    def summary(self) -> dict[str, Any]:
        return {"calibrated_on": self.source, "precision": self.precision, "threshold": self.threshold}

    def probabilities(self, shortlist: Shortlist) -> np.ndarray:
        """Return the probabilities of the shortlisted classes, (queries, SHORTLIST).

        They are a softmax over the classes and "none of the classes". So a row sums to less than 1,
        and the remainder is the probability that none of them is right.
        """
        log_sharpness, log_none_sharpness, offset, crowding_slope, smallness_slope = self.adjustments
        best_score = np.nan_to_num(shortlist.scores[:, 0], neginf=0)
        none_score = NONE + CROWDING * shortlist.crowding + offset
        none_score += crowding_slope * (shortlist.crowding - _USUAL_CROWDING)
        none_score += smallness_slope * (shortlist.sizes[:, 0] ** -0.5 - _USUAL_SMALLNESS)

        # All odds are relative to the best class.
        odds = np.exp(np.exp(log_sharpness) * (shortlist.scores - best_score[:, None]))
        log_odds_of_none = np.exp(log_none_sharpness) * (none_score - best_score)
        odds_of_none = np.exp(log_odds_of_none.clip(-100, 100))
        return odds / (odds.sum(1) + odds_of_none)[:, None]

    def results(self, matches: Sequence[list[Match]], shortlist: Shortlist) -> list[Result]:
        """Combine each query's matches and its shortlist into a `Result`."""
        probabilities = self.probabilities(shortlist)
        best = probabilities[:, 0]
        confidences = best / probabilities.sum(1).clip(np.finfo(float).tiny)
        known = best >= self.threshold
        return many(
            Result,
            matches,
            shortlist.labels[:, 0].tolist(),
            confidences.tolist(),
            best.tolist(),
            known.tolist(),
            _candidates(shortlist, probabilities),
            count=len(matches),
        )


def _candidates(shortlist: Shortlist, probabilities: np.ndarray) -> list[list[Candidate]]:
    """Return each query's candidates. For speed, all are created at once and then split up."""
    is_class = np.isfinite(shortlist.scores[:, :CANDIDATES])
    labels = shortlist.labels[:, :CANDIDATES][is_class]
    chances = probabilities[:, :CANDIDATES][is_class]
    candidates = many(Candidate, labels.tolist(), chances.tolist(), count=len(labels))
    ends = is_class.sum(1).cumsum().tolist()
    return [candidates[start:end] for start, end in pairwise([0, *ends])]


def _lowest_threshold(precision: float) -> float:
    """An answer that is more likely wrong than right counts only if `precision` is as low."""
    return min(0.5, precision)


def _threshold_for(precision: float, probabilities: np.ndarray, outcomes: Outcomes) -> float:
    """Return the lowest threshold at which the answers reach `precision`.

    They must reach it in two ways: by the share that was right, and by their mean probability.
    The result is at most halfway from `precision` to 1. A mistake with a higher probability than
    that is most likely a wrong label, which no threshold can exclude.
    """
    counted = np.flatnonzero(outcomes.weights)
    order = counted[np.argsort(-probabilities[counted])]
    weights = outcomes.weights[order]
    thresholds = probabilities[order]

    # Element i of each array describes the answers that the threshold `thresholds[i]` would allow.
    answered = np.cumsum(weights)
    observed = np.cumsum(weights * outcomes.right[order]) / answered
    expected = np.cumsum(weights * thresholds) / answered
    sufficient = thresholds[np.minimum(observed, expected) >= precision]

    highest = (1 + precision) / 2
    if len(sufficient) == 0:
        return highest
    return min(float(sufficient[-1]), highest)
