"""Says how uncertain a figure is. The queries of one scene succeed or fail together, so scenes are what is counted."""

from dataclasses import dataclass

import numpy as np

_RESAMPLES = 2000
_PERCENTILES = 2.5, 97.5


@dataclass(frozen=True)
class Estimate:
    """A mean, and its 95% interval."""

    mean: float
    low: float
    high: float


def effective_count(scenes: np.ndarray, weights: np.ndarray) -> float:
    """Return how many independent queries these are worth, if those of a scene all have one outcome."""
    totals = np.bincount(scenes, weights)
    return float(totals.sum() ** 2 / (totals @ totals))


def estimate(outcomes: np.ndarray, scenes: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """Return the mean of outcomes from 0 to 1, with Wilson's interval for the count that their scenes are worth.

    Args:
        outcomes: Each query's value, or NaN where it was not counted.
        scenes: Each query's scene, as a number.
    """
    from scipy.stats import t

    counted = ~np.isnan(outcomes)
    outcomes, scenes = outcomes[counted], scenes[counted]
    shares = np.ones(len(outcomes)) if weights is None else weights[counted]
    shares = shares / shares.sum()
    mean, scene_count = float(np.clip(shares @ outcomes, 0, 1)), len(np.unique(scenes))
    if scene_count < 2:
        return Estimate(mean, 0.0, 1.0)

    errors = shares * (outcomes - mean)
    by_scene = np.bincount(scenes, errors)
    variance = max(by_scene @ by_scene, errors @ errors) * scene_count / (scene_count - 1)
    count = mean * (1 - mean) / variance if np.ptp(outcomes) else effective_count(scenes, shares)
    pull = t.ppf(0.975, scene_count - 1) ** 2 / max(count, 1e-9)
    centre = (mean + pull / 2) / (1 + pull)
    radius = np.sqrt(pull * mean * (1 - mean) + pull**2 / 4) / (1 + pull)
    return Estimate(mean, float(np.clip(centre - radius, 0, mean)), float(np.clip(centre + radius, mean, 1)))


def paired_difference(ours: np.ndarray, theirs: np.ndarray, scenes: np.ndarray) -> Estimate:
    """Return the mean of `ours - theirs`, with its interval from a paired bootstrap.

    Each resample draws whole scenes with replacement, and uses the same ones for both models. The arguments are as
    for `estimate`.
    """
    gains = ours - theirs
    counted = ~np.isnan(gains)
    _, scenes = np.unique(scenes[counted], return_inverse=True)
    totals, sizes = np.bincount(scenes, gains[counted]), np.bincount(scenes)
    rng = np.random.default_rng(0)
    drawn = (rng.integers(len(sizes), size=len(sizes)) for _ in range(_RESAMPLES))
    low, high = np.percentile([totals[each].sum() / sizes[each].sum() for each in drawn], _PERCENTILES)
    return Estimate(float(gains[counted].mean()), float(low), float(high))
