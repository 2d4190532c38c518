"""Clusters similar vectors, without labels and without being told the number of clusters."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .neighbours import Nearest, nearest


def nearest_others(vectors: np.ndarray, k: int) -> Nearest:
    """Return each vector's k nearest neighbours other than itself, or all if there are fewer."""
    scores, positions = nearest(vectors, vectors, k + 1)
    is_self = positions == np.arange(len(vectors))[:, None]
    # Among many equal vectors, one may not find itself. It then drops its last neighbour instead.
    is_self[~is_self.any(1), -1] = True
    shape = len(vectors), positions.shape[1] - 1
    return scores[~is_self].reshape(shape), positions[~is_self].reshape(shape)


def linked(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return a group number for each of `count` items.

    Two items share a number if a chain of `pairs`, of shape (n, 2), connects them.
    """
    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (count, count))
    _, numbers = connected_components(graph, directed=False)
    return numbers


def members_of(numbers: np.ndarray) -> list[np.ndarray]:
    """Given each item's group number, return the groups of two or more items, the largest first."""
    order = np.argsort(numbers, kind="stable")
    group_starts = np.flatnonzero(np.diff(numbers[order])) + 1
    groups = [group for group in np.split(order, group_starts) if len(group) > 1]
    return sorted(groups, key=lambda group: (-len(group), group[0]))


def average_linkage(vectors: np.ndarray, threshold: float) -> np.ndarray:
    """Cluster unit vectors, of shape (n, dim), and return a group number for each.

    Two groups are joined if the mean cosine between their members is at least `threshold`. That
    mean is the inner product of the groups' means, so no matrix of all pairs is needed. Groups
    that are each other's nearest can be joined in any order, so each round joins all such pairs.
    """
    # A group is kept at the row of one of its members. `active` lists those that may still grow.
    means = vectors.copy()
    sizes = np.ones((len(vectors), 1), np.float32)
    active = np.arange(len(vectors))
    joined = [np.empty((0, 2), int)]
    while len(active) > 1:
        scores, partners = nearest_others(means[active], 1)
        scores = scores[:, 0]
        partners = partners[:, 0]
        places = np.arange(len(active))
        # Of two groups that are each other's nearest, the first absorbs the second.
        is_first = (partners[partners] == places) & (places < partners)
        if not is_first.any():
            # With rounding, tied groups can point at each other in a circle. Join the best pair.
            is_first = places == scores.argmax()
        is_first &= scores >= threshold
        first = active[is_first]
        second = active[partners[is_first]]
        total = sizes[first] + sizes[second]
        means[first] = (sizes[first] * means[first] + sizes[second] * means[second]) / total
        sizes[first] = total
        joined.append(np.column_stack([first, second]))
        active = np.setdiff1d(active[scores >= threshold], second)
    return linked(len(vectors), np.concatenate(joined))
