"""Groups of similar vectors, with no labels and no number of groups given."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .neighbours import Found, nearest


def nearest_others(vectors: np.ndarray, k: int) -> Found:
    """Each vector's k nearest among the others, or all if they are fewer."""
    scores, positions = nearest(vectors, vectors, k + 1)
    own = positions == np.arange(len(vectors))[:, None]
    own[~own.any(1), -1] = True
    shape = len(vectors), positions.shape[1] - 1
    return scores[~own].reshape(shape), positions[~own].reshape(shape)


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, the same for those that a chain of the (n, 2) pairs joins."""
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    return connected_components(graph, directed=False)[1]


def members_of(numbers: np.ndarray) -> list[np.ndarray]:
    """The positions that share each number, for those that two or more share. The largest group is first."""
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return sorted((group for group in groups if len(group) > 1), key=lambda group: (-len(group), group[0]))


def average_linkage(vectors: np.ndarray, threshold: float) -> np.ndarray:
    """A group's number for each unit vector. Two groups are joined while their mean cosine reaches `threshold`.

    That mean is the product of the groups' means, so no matrix of all pairs is needed. Groups that are each
    other's nearest can be joined in any order, so each round joins all such pairs.
    """
    means, sizes, active = vectors.copy(), np.ones((len(vectors), 1), np.float32), np.arange(len(vectors))
    joined = [np.empty((0, 2), int)]
    while len(active) > 1:
        scores, partners = (found[:, 0] for found in nearest_others(means[active], 1))
        places = np.arange(len(active))
        is_first = (partners[partners] == places) & (places < partners)
        if not is_first.any():  # Rounding can break a tie in a circle.
            is_first = places == scores.argmax()
        is_first &= scores >= threshold
        first, second = active[is_first], active[partners[is_first]]
        total = sizes[first] + sizes[second]
        means[first], sizes[first] = (sizes[first] * means[first] + sizes[second] * means[second]) / total, total
        joined.append(np.column_stack([first, second]))
        active = np.setdiff1d(active[scores >= threshold], second)
    return linked(len(vectors), np.concatenate(joined))
