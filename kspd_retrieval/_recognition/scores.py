"""Scores the classes for a query, so that the query can be named after the best one.

With the query q, a class of n images whose mean vector is m has the score

    COSINE q·m/‖m‖ + DOT q·m + DAMPED q·Wm/√(m·Wm) + SMALLNESS/√n + TIGHTNESS ‖m‖

where W = I - DᵀD, and D comes from `fit_damping`. "None of the classes" has the score
NONE + CROWDING c, where c is the cosine of the query's tenth nearest image. docs/mathematics.md
gives the reason for each term, under "Choosing a query's label".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple, Self

import numpy as np

from .._search import inner_products

NEIGHBOURS = 10  # How many of a query's nearest images are used to name it.
SHORTLIST = 8  # How many of a query's best classes get a probability.

# The weights of the terms, in log odds. `python -m benchmarks.naming_weights` fits them.
COSINE = 20.3
DOT = -11.0
DAMPED = 16.9
SMALLNESS = 2.4
TIGHTNESS = 0.8
NONE = 6.5
CROWDING = 5.6

# A class gets a bonus, which grows as its nearest image's cosine goes from `_COPY_FROM` to 1.
# It makes a copy of a stored photograph take that photograph's label.
_COPY_BONUS = 40.0
_COPY_FROM = 0.9

_DAMPED_DIRECTIONS = 64
_DAMPING_STRENGTH = 3.0
_LEAST_KEPT = 1 / 64  # No direction is damped to less than this share.


@dataclass(frozen=True)
class ClassSums:
    """What the scores need to know of several classes. A store keeps it, so that no query reads a whole class.

    Attributes:
        labels: The classes, sorted.
        counts: The number of images in each class, (classes,).
        totals: The sum of each class's vectors, (classes, dim).
    """

    labels: Sequence[str]
    counts: np.ndarray
    totals: np.ndarray

    @classmethod
    def of(cls, labels: Sequence[str | None], totals: np.ndarray, counts: np.ndarray | int = 1) -> Self:
        """Add up the rows of `totals`, (n, dim), by label. Row i stands for `counts[i]` images."""
        from scipy.sparse import csr_array

        classes = sorted({label for label in labels if label is not None})
        position_of = {label: position for position, label in enumerate(classes)}
        rows = [row for row, label in enumerate(labels) if label is not None]
        positions = [position_of[label] for label in labels if label is not None]
        members = csr_array((np.ones(len(rows)), (positions, rows)), shape=(len(classes), len(labels)))
        class_counts = members @ np.broadcast_to(counts, len(labels))
        return cls(classes, class_counts.astype(np.int64), (members @ totals).astype(np.float32))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Add up one or more sets of sums."""
        labels = [label for part in parts for label in part.labels]
        counts = np.concatenate([part.counts for part in parts])
        return cls.of(labels, np.concatenate([part.totals for part in parts]), counts)


def fit_damping(vectors: np.ndarray) -> np.ndarray:
    """Fit the damping, which shrinks the directions that the index's images use most.

    Args:
        vectors: A sample of the index's vectors, (n, dim).

    Returns:
        The matrix D, (directions, dim). A vector x is damped as x - DᵀDx.
    """
    from sklearn.utils.extmath import randomized_svd

    count, dim = vectors.shape
    rank = min(_DAMPED_DIRECTIONS, count, dim)
    _, singular_values, directions = randomized_svd(vectors, rank, random_state=0)
    kept = np.maximum(1 / (1 + _DAMPING_STRENGTH * dim * singular_values**2 / count), _LEAST_KEPT)
    return (np.sqrt(1 - kept)[:, None] * directions).astype(np.float32)


def class_terms(sums: ClassSums, damping: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the five terms of each class's score, without their weights.

    Returns:
        The vectors that are multiplied with the query, each (classes, dim): m/‖m‖, m and
        Wm/√(m·Wm). Then the numbers that are added, each (classes,): 1/√n and ‖m‖.
    """
    counts = sums.counts.clip(1).astype(np.float32)
    means = sums.totals / counts[:, None]
    damped = means - (means @ damping.T) @ damping
    lengths = np.sqrt(np.einsum("cd,cd->c", means, means).clip(1e-12))
    damped_lengths = np.sqrt(np.einsum("cd,cd->c", means, damped).clip(1e-12))
    vectors = [means / lengths[:, None], means, damped / damped_lengths[:, None]]
    numbers = [counts**-0.5, lengths]
    return vectors, numbers


def _as_linear_layer(sums: ClassSums, damping: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights, (classes, dim), and the biases, (classes,). A class without images scores -inf."""
    (unit, mean, damped), (smallness, tightness) = class_terms(sums, damping)
    weights = COSINE * unit + DOT * mean + DAMPED * damped
    biases = np.where(sums.counts > 0, SMALLNESS * smallness + TIGHTNESS * tightness, -np.inf)
    return weights.astype(np.float32), biases.astype(np.float32)


class Neighbours(NamedTuple):
    """Each query's nearest images, best first. Both arrays are (queries, up to NEIGHBOURS).

    Where a query has too few, the label is None and the cosine is -inf.
    """

    labels: np.ndarray
    cosines: np.ndarray

    @property
    def crowding(self) -> np.ndarray:
        """The cosine of each query's tenth neighbour, or 0 if it has fewer."""
        if self.cosines.shape[1] < NEIGHBOURS:
            return np.zeros(len(self.cosines))
        return np.nan_to_num(self.cosines[:, NEIGHBOURS - 1].astype(float), neginf=0)


class Shortlist(NamedTuple):
    """Each query's best classes, best first.

    Attributes:
        labels: (queries, SHORTLIST). If there are too few classes, the rest is None.
        scores: (queries, SHORTLIST). If there are too few classes, the rest is -inf.
        sizes: The number of images in each of those classes, (queries, SHORTLIST).
        crowding: See `Neighbours`, (queries,). Where the images lie close together, a high score is weaker evidence.
        rival: The score of the best class that may not be named, or -inf, (queries,).
    """

    labels: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    crowding: np.ndarray
    rival: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def without(self, labels: np.ndarray) -> Self:
        """Return the shortlist as if, for the query i, the index lacked the class `labels[i]`."""
        scores = np.where(self.labels == labels[:, None], -np.inf, self.scores)
        order = np.argsort(-scores, axis=1, kind="stable")
        return self._replace(
            labels=np.take_along_axis(self.labels, order, 1),
            scores=np.take_along_axis(scores, order, 1),
            sizes=np.take_along_axis(self.sizes, order, 1),
        )


class Classifier:
    """Scores the classes of `sums` by the formula above. `damping` comes from `fit_damping`."""

    def __init__(self, sums: ClassSums, damping: np.ndarray) -> None:
        self._sums = sums
        self._damping = damping
        self._weights, self._biases = _as_linear_layer(sums, damping)
        self._labels = np.array(sums.labels, object)
        self._column_of = {label: column for column, label in enumerate(sums.labels)}

    def scores(
        self, queries: np.ndarray, neighbours: Neighbours, left_out: Sequence[tuple[int, str, np.ndarray]] = ()
    ) -> np.ndarray:
        """Return each query's score for each class, (queries, classes).

        Args:
            queries: Unit vectors, (queries, dim).
            left_out: For the queries that are stored images: the query's position, its stored label and its stored
                vector. That class is scored as if it lacked the image.
        """
        scores = inner_products(queries, self._weights)
        scores += self._biases
        if counted := [image for image in left_out if image[1] in self._column_of]:
            positions, labels, vectors = map(list, zip(*counted, strict=True))
            columns = [self._column_of[label] for label in labels]
            rest = ClassSums(labels, self._sums.counts[columns] - 1, self._sums.totals[columns] - np.stack(vectors))
            weights, biases = _as_linear_layer(rest, self._damping)
            scores[positions, columns] = np.vecdot(queries[positions], weights) + biases

        close_queries, ranks = np.nonzero(neighbours.cosines > _COPY_FROM)
        close_columns = self._columns_of(neighbours.labels[close_queries, ranks])
        # Neighbours are sorted, so the first of a query and a class is the nearest.
        _, first = np.unique(close_queries * (len(self._labels) + 1) + close_columns, return_index=True)
        first = first[close_columns[first] >= 0]
        closeness = (neighbours.cosines[close_queries[first], ranks[first]] - _COPY_FROM) / (1 - _COPY_FROM)
        scores[close_queries[first], close_columns[first]] += _COPY_BONUS * closeness**4
        return scores

    def among(self, neighbours: Neighbours) -> np.ndarray:
        """Return which classes are among each query's neighbours, (queries, classes)."""
        columns = self._columns_of(neighbours.labels)
        is_among = np.zeros((len(columns), len(self._labels) + 1), bool)  # The last column takes the -1.
        np.put_along_axis(is_among, columns, True, 1)
        return is_among[:, :-1]

    def shortlist(self, scores: np.ndarray, neighbours: Neighbours, allowed: np.ndarray | None = None) -> Shortlist:
        """Return each query's best classes, of those that are `allowed`, (queries, classes). This spoils `scores`."""
        rival = np.full(len(scores), -np.inf)
        if allowed is not None:
            rival = scores.max(1, where=~allowed, initial=-np.inf).astype(float)
            scores = np.where(allowed, scores, -np.inf)

        shape, queries = (len(scores), SHORTLIST), np.arange(len(scores))
        labels, best_scores, sizes = np.full(shape, None, object), np.full(shape, -np.inf), np.ones(shape, int)
        for rank in range(min(SHORTLIST, len(self._labels))):  # Eight passes of argmax are quicker than a partition.
            columns = scores.argmax(1)
            labels[:, rank] = self._labels[columns]
            best_scores[:, rank] = scores[queries, columns]
            sizes[:, rank] = self._sums.counts[columns].clip(1)
            scores[queries, columns] = -np.inf
        labels[best_scores == -np.inf] = None
        return Shortlist(labels, best_scores, sizes, neighbours.crowding, rival)

    def _columns_of(self, labels: np.ndarray) -> np.ndarray:
        """Return each label's column in the scores, or -1."""
        columns = map(self._column_of.get, labels.ravel().tolist(), repeat(-1))
        return np.fromiter(columns, int, labels.size).reshape(labels.shape)
