"""From the classes' scores to probabilities, and to the choice between answering and not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np

from .naming import CROWDING, NONE, Shortlist
from .results import Candidate, Match, Result, many

PRECISION = 0.9
CANDIDATES = 5
# How far each of an index's five `adjustments` is expected to lie from 0.
# Its own images differ too much from its queries to say more than how much to doubt.
_SPREADS = {"held-out images": np.array([0.3, 0.5, 1.5, 5.0, 2.0]), "own images": np.array([0, 0, 1.5, 0, 0])}
_USUAL_CROWDING, _USUAL_SMALLNESS = 0.4, 0.3

Source = Literal["held-out images", "own images", "too few images"]


@dataclass(frozen=True)
class Outcomes:
    """Queries, with how far each answer was `right`, from 0 to 1. Each counts as `weights` queries in a fit."""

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
        adjustments: See `probabilities`. With zeros, the scores are taken for log odds as they are.
        origin: The DATA and the split of any held-out images.
    """

    source: Source
    precision: float
    threshold: float
    adjustments: Sequence[float] = (0.0,) * 5
    origin: str | None = None

    @classmethod
    def unfitted(cls, precision: float) -> Self:
        """If the probabilities are spread evenly, those above this threshold have the mean `precision`."""
        return cls("too few images", precision, max(2 * precision - 1, min(0.5, precision)))

    @classmethod
    def fit(cls, outcomes: Outcomes, source: Source, precision: float) -> Self:
        """The likeliest adjustments, given which answers were right."""
        from scipy.optimize import minimize

        start = replace(cls.unfitted(precision), source=source)
        spreads = _SPREADS[source]

        def loss(steps: np.ndarray) -> float:
            tried = replace(start, adjustments=steps * spreads)
            best = tried.probabilities(outcomes.shortlist)[:, 0].clip(1e-9, 1 - 1e-9)
            likelihoods = outcomes.right * np.log(best) + (1 - outcomes.right) * np.log(1 - best)
            return steps @ steps / 2 - outcomes.weights @ likelihoods

        found = minimize(loss, np.zeros(len(spreads)), bounds=[(-10, 10)] * len(spreads))
        fitted = replace(start, adjustments=(found.x * spreads).tolist())
        if source == "own images":  # They are too unlike its queries to place the threshold.
            return fitted
        threshold = _threshold(fitted.probabilities(outcomes.shortlist)[:, 0], outcomes, precision)
        return replace(fitted, threshold=max(min(0.5, precision), threshold))

    def summary(self) -> dict[str, Any]:
        return {"calibrated_on": self.source, "precision": self.precision, "threshold": self.threshold}

    def probabilities(self, shortlist: Shortlist) -> np.ndarray:
        """Of the shortlisted classes. What a row lacks of 1 is the probability that none is right."""
        against_rivals, against_none, doubt, by_crowding, by_smallness = self.adjustments
        best = np.nan_to_num(shortlist.scores[:, 0], neginf=0)
        none = NONE + CROWDING * shortlist.crowding + doubt
        none += by_crowding * (shortlist.crowding - _USUAL_CROWDING)
        none += by_smallness * (shortlist.sizes[:, 0] ** -0.5 - _USUAL_SMALLNESS)
        odds = np.exp(np.exp(against_rivals) * (shortlist.scores - best[:, None]))
        odds_of_none = np.exp((np.exp(against_none) * (none - best)).clip(-100, 100))
        return odds / (odds.sum(1) + odds_of_none)[:, None]

    def results(self, matches: Sequence[list[Match]], shortlist: Shortlist) -> list[Result]:
        probabilities = self.probabilities(shortlist)
        confidences = probabilities[:, 0] / probabilities.sum(1).clip(np.finfo(float).tiny)
        labels, chances = shortlist.labels[:, :CANDIDATES], probabilities[:, :CANDIDATES]
        filled = np.isfinite(shortlist.scores[:, :CANDIDATES])
        in_a_row = many(Candidate, labels[filled].tolist(), chances[filled].tolist(), count=filled.sum())
        candidates = [in_a_row[start:end] for start, end in pairwise([0, *filled.sum(1).cumsum().tolist()])]
        columns = labels[:, 0], confidences, chances[:, 0], chances[:, 0] >= self.threshold
        return many(Result, matches, *(column.tolist() for column in columns), candidates, count=len(matches))


def _threshold(probabilities: np.ndarray, outcomes: Outcomes, precision: float) -> float:
    """The lowest at which the answers reach `precision`, both as they turned out and by their own probabilities.

    It is at most halfway from `precision` to 1. Mistakes above that are wrong labels, which no threshold mends.
    """
    (counted,) = np.nonzero(outcomes.weights)
    order = counted[np.argsort(-probabilities[counted])]
    weights, ranked = outcomes.weights[order], probabilities[order]
    found, expected = (np.cumsum(weights * right) / np.cumsum(weights) for right in (outcomes.right[order], ranked))
    (enough,) = np.nonzero(np.minimum(found, expected) >= precision)
    return min(float(ranked[enough[-1]]) if len(enough) else 1, (1 + precision) / 2)
