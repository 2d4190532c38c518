"""Turns the classes' scores into probabilities, and decides whether a query counts as known.

Held-out images, which are not in the index, give the best calibration. Without them, the index's own images are the
queries, each left out while it is answered.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from .scores import CROWDING, NONE, Shortlist

PRECISION = 0.9  # The default share of the answers that should be right.
FEWEST_IMAGES = 30

# If the images include no unknown class, this share of future queries is assumed to be unknown.
_UNKNOWN_SHARE_FOR_OWN = 0.2
_UNKNOWN_SHARE_FOR_HELD_OUT = 0.05

# A model recognises its training images far better than new ones. So all the images of the classes
# that it was trained on count together as only a few queries, and never as wholly right.
_TRAINED_TOTAL_WEIGHT = 5
_TRAINED_CREDIT = 0.9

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
class _Outcomes:
    """The answers to labelled queries, on which a calibration is fitted.

    Attributes:
        right: Whether each query's best class was right, (queries,). It may lie between 0 and 1.
        weights: How much each query counts in the fit, (queries,).
    """

    shortlist: Shortlist
    right: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(
        cls,
        shortlist: Shortlist,
        labels: np.ndarray,
        unknown_share: float,
        weights: np.ndarray,
        credit: np.ndarray | float = 1,
    ) -> Self:
        """Compare the answers with the true `labels`, and add simulated queries of unknown classes.

        Each query appears twice. The second time, its own class is removed from its shortlist, so that
        it stands for a class that the index lacks, and any answer is wrong.

        Args:
            unknown_share: The share of each query's weight that goes to its second appearance.
            credit: What a right answer is worth, from 0 to 1.
        """
        right = (shortlist.labels[:, 0] == labels) * credit
        return cls(
            shortlist=Shortlist.joined([shortlist, shortlist.without(labels)]),
            right=np.concatenate([right, np.zeros_like(right)]),
            weights=np.concatenate([(1 - unknown_share) * weights, unknown_share * weights]),
        )


@dataclass(frozen=True)
class Calibration:
    """How an index turns scores into probabilities.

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
    def on_own_images(cls, shortlist: Shortlist, labels: np.ndarray, is_trained: np.ndarray, precision: float) -> Self:
        """Fit it on the index's own images. `is_trained` says for each whether the model learned its class."""
        # A class that the model was not trained on counts as one query, since its photographs are
        # often shots of one scene.
        _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
        trained_weight = _TRAINED_TOTAL_WEIGHT / max(1, is_trained.sum())
        weights = np.where(is_trained, trained_weight, 1 / class_sizes[classes]).clip(max=1)
        credit = np.where(is_trained, _TRAINED_CREDIT, 1)
        outcomes = _Outcomes.of(shortlist, labels, _UNKNOWN_SHARE_FOR_OWN, weights, credit)
        return cls._fit(outcomes, "own images", precision)

    @classmethod
    def on_held_out(cls, shortlist: Shortlist, labels: np.ndarray, is_known: np.ndarray, precision: float) -> Self:
        """Fit it on images that are not in the index. `is_known` says for each whether the index has its class."""
        unknown_share = _UNKNOWN_SHARE_FOR_HELD_OUT if is_known.all() else 0
        outcomes = _Outcomes.of(shortlist, labels, unknown_share, np.ones(len(labels)))
        return cls._fit(outcomes, "held-out images", precision)

    @classmethod
    def _fit(cls, outcomes: _Outcomes, source: Source, precision: float) -> Self:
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

        They are a softmax over those classes, their rival and "none of the classes". So a row sums to
        less than 1, and the remainder is the probability that none of them is right.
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
        odds_of_rival = np.exp((np.exp(log_sharpness) * (shortlist.rival - best_score)).clip(max=100))
        return odds / (odds.sum(1) + odds_of_none + odds_of_rival)[:, None]


def _lowest_threshold(precision: float) -> float:
    """An answer that is more likely wrong than right counts only if `precision` is as low."""
    return min(0.5, precision)


def _threshold_for(precision: float, probabilities: np.ndarray, outcomes: _Outcomes) -> float:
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
