"""Puts a confidence interval on the difference between two models on the same queries."""

from dataclasses import dataclass

import numpy as np

_RESAMPLES = 2000
_PERCENTILES = 2.5, 97.5


@dataclass(frozen=True)
class Difference:
    """A difference of two means, and its 95% interval."""

    mean: float
    low: float
    high: float


def paired_difference(ours: np.ndarray, theirs: np.ndarray) -> Difference:
    """Return the mean of `ours - theirs`, with its interval from a paired bootstrap.

    Each resample draws the queries with replacement, and uses the same ones for both models.

    Args:
        ours, theirs: A metric's value for each query, or NaN where it was not counted.
    """
    gains = ours - theirs
    gains = gains[~np.isnan(gains)]
    rng = np.random.default_rng(0)
    means = [rng.choice(gains, len(gains)).mean() for _ in range(_RESAMPLES)]
    low, high = np.percentile(means, _PERCENTILES)
    return Difference(float(gains.mean()), float(low), float(high))
