"""Finds the images that probably have a wrong label, and those that are unlike all the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

_RIDGE_PENALTY = 3.0
_SCORES_AT_ONCE = 2**22
# An outlier lies this many standard deviations below the median cosine, and at least this gap.
_OUTLIER_DEVIATIONS = 7
_MIN_OUTLIER_GAP = 0.03
_MAD_TO_STD = 1.4826  # The ratio of a normal distribution's standard deviation to its MAD.


class Suspect(NamedTuple):
    """An image whose label is probably wrong. A higher `score` means that this is more likely."""

    position: int
    suggested: str
    score: float


def wrong_labels(vectors: np.ndarray, labels: Sequence[str]) -> list[Suspect]:
    """Return the images that a classifier fitted to all the others puts in another class.

    The classifier is a ridge regression, from which one image can be left out exactly, without a
    new fit. An image that is alone in its class is never a suspect, since nothing else shows what
    that class looks like. The suspect with the highest score comes first.

    Args:
        vectors: The embeddings, of shape (images, dim).
    """
    names, classes, sizes = np.unique(np.array(labels, object), return_inverse=True, return_counts=True)
    count, dim = vectors.shape
    if len(names) < 2:
        return []
    ridge = _RIDGE_PENALTY * count / dim * np.eye(dim)
    inverse = np.linalg.inv(vectors.T @ vectors + ridge).astype(np.float32)
    # Each class's targets are scaled so that a small class is not lost beside large ones.
    median_size = np.median(sizes)
    class_targets = np.sqrt(median_size / sizes.clip(median_size / 4)).astype(np.float32)
    targets = class_targets[classes]
    target_matrix = csr_array((targets, (classes, np.arange(count))))  # (classes, images)
    weights = target_matrix @ vectors @ inverse

    suspects = []
    block_count = 1 + count * max(dim, len(names)) // _SCORES_AT_ONCE
    for block in np.array_split(np.arange(count), block_count):
        at_own_class = np.arange(len(block)), classes[block]
        # With an image left out, its prediction y becomes (y - h * target) / (1 - h).
        leverage = np.einsum("nd,nd->n", vectors[block] @ inverse, vectors[block])  # h
        scores = vectors[block] @ weights.T
        scores[at_own_class] -= leverage * targets[block]
        scores /= 1 - leverage[:, None]

        own_scores = scores[at_own_class]
        scores[at_own_class] = -np.inf
        rivals = scores.argmax(1)
        rival_scores = scores.max(1)
        has_classmates = sizes[classes[block]] > 1
        for i in np.flatnonzero((rival_scores > np.maximum(own_scores, 0)) & has_classmates):
            # A hard image still looks somewhat like its class, and a mislabelled one does not.
            # So the score of its own class counts twice.
            score = float(rival_scores[i] - 2 * own_scores[i])
            suspects.append(Suspect(int(block[i]), names[rivals[i]], score))
    return sorted(suspects, key=lambda suspect: -suspect.score)


def outliers(closeness: np.ndarray) -> np.ndarray:
    """Return the positions of the cosines that lie far below the median, the lowest first."""
    median = np.median(closeness)
    # Unlike the usual estimate, the median absolute deviation (MAD) is not widened by outliers.
    deviation = _MAD_TO_STD * np.median(np.abs(closeness - median))
    limit = median - max(_OUTLIER_DEVIATIONS * deviation, _MIN_OUTLIER_GAP)
    order = np.argsort(closeness)
    return order[closeness[order] < limit]
