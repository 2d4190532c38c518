"""Images that do not fit: their label, or the collection."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

_PENALTY = 3.0
_SCORES_AT_ONCE = 2**22
_DEVIATIONS, _LEAST_GAP = 7, 0.03


class Suspect(NamedTuple):
    position: int
    suggested: str
    score: float


def wrong_labels(vectors: np.ndarray, labels: Sequence[str]) -> list[Suspect]:
    """The images that a classifier of all the others puts in another class, the likeliest to be wrong first.

    The classifier is a ridge regression, from which one image can be left out exactly, with no new fit. An image that
    is alone in its class is never a suspect, since nothing else shows what that class looks like.
    """
    names, classes, sizes = np.unique(np.array(labels, object), return_inverse=True, return_counts=True)
    count, dim = vectors.shape
    if len(names) < 2:
        return []
    inverse = np.linalg.inv(vectors.T @ vectors + _PENALTY * count / dim * np.eye(dim)).astype(np.float32)
    # Each class's targets are scaled so that a small class is not lost beside large ones.
    targets = np.sqrt(np.median(sizes) / sizes.clip(np.median(sizes) / 4)).astype(np.float32)[classes]
    weights = csr_array((targets, (classes, np.arange(count)))) @ vectors @ inverse
    suspects = []
    for part in np.array_split(np.arange(count), 1 + count * max(dim, len(names)) // _SCORES_AT_ONCE):
        leverage = np.einsum("nd,nd->n", vectors[part] @ inverse, vectors[part])
        scores, place = vectors[part] @ weights.T, (np.arange(len(part)), classes[part])
        scores[place] -= leverage * targets[part]
        scores /= 1 - leverage[:, None]
        own, scores[place] = scores[place], -np.inf
        rivals, rival = scores.argmax(1), scores.max(1)
        # A hard image still looks somewhat like its class, and a mislabelled one does not: so `own` counts twice.
        for i in np.flatnonzero((rival > np.maximum(own, 0)) & (sizes[classes[part]] > 1)):
            suspects.append(Suspect(int(part[i]), names[rivals[i]], float(rival[i] - 2 * own[i])))
    return sorted(suspects, key=lambda suspect: -suspect.score)


def outliers(closeness: np.ndarray) -> np.ndarray:
    """The positions of the cosines that lie far under the median, the lowest first."""
    median = np.median(closeness)
    deviation = 1.4826 * np.median(np.abs(closeness - median))  # A standard deviation that outliers do not widen.
    order = np.argsort(closeness)
    return order[closeness[order] < median - max(_DEVIATIONS * deviation, _LEAST_GAP)]
