"""Scores the classes for a query, so that the query can be named after the best one.

With the query q, a class of n images whose mean vector is m has the score

    COSINE q·m/‖m‖ + DOT q·m + DAMPED q·Wm/√(m·Wm) + SMALLNESS/√n + TIGHTNESS ‖m‖

where W = I - DᵀD, and D comes from `fit_damping`. "None of the classes" has the score
NONE + CROWDING c, where c is the cosine of the query's tenth nearest image. docs/mathematics.md
gives the reason for each term, under "Choosing a query's label".
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple, Self

import numpy as np
import torch

from .catalogue import Catalogue
from .class_sums import ClassSums
from .gallery import Gallery, Ranking

NEIGHBOURS = 10  # How many of a query's nearest images are used to name it.
SHORTLIST = 8  # How many of a query's best classes get a probability.
# With more classes than this, only the classes of a query's nearest images are scored.
ALL_SCORED_UP_TO = 10_000
# The size of a batch: in scores if all classes are scored, and otherwise in queries.
_SCORES_AT_ONCE = 2**18
_QUERIES_AT_ONCE = 32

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


@dataclass(frozen=True)
class _LinearClassifier:
    """The score's formula as a linear layer: the scores are `queries @ weights.T + biases`.

    `weights` is (classes, dim) and `biases` is (classes,). A class without images scores -inf.
    """

    sums: ClassSums
    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def of(cls, sums: ClassSums, damping: np.ndarray) -> Self:
        (unit, mean, damped), (smallness, tightness) = class_terms(sums, damping)
        weights = COSINE * unit + DOT * mean + DAMPED * damped
        biases = np.where(sums.counts > 0, SMALLNESS * smallness + TIGHTNESS * tightness, -np.inf)
        return cls(sums, weights, biases)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.array(self.sums.labels, object)

    @cached_property
    def column_of(self) -> dict[str | None, int]:
        """For each label, its column in the scores."""
        return {label: column for column, label in enumerate(self.sums.labels)}


class _Neighbours(NamedTuple):
    """The ten nearest images of each query in a batch, flattened to one value per neighbour.

    `queries` has the position in the batch of the query that each neighbour belongs to.
    """

    queries: np.ndarray
    labels: list[str | None]
    cosines: np.ndarray

    @classmethod
    def of(cls, rankings: Sequence[Ranking]) -> Self:
        nearest = [ranking.matches[:NEIGHBOURS] for ranking in rankings]
        queries = np.repeat(np.arange(len(nearest)), list(map(len, nearest)))
        matches = list(chain(*nearest))
        labels = [match.label for match in matches]
        return cls(queries, labels, np.array([match.score for match in matches]))

    @property
    def distinct_labels(self) -> set[str]:
        return {label for label in self.labels if label is not None}

    def best_in_each_class(self, classifier: _LinearClassifier) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """Find each query's nearest neighbour in each class that is among its neighbours.

        Returns:
            An index into the (queries, classes) scores, and the neighbour's cosine for each cell.
        """
        # A neighbour whose label is not scored gets the column -1.
        columns = np.fromiter(map(classifier.column_of.get, self.labels, repeat(-1)), int)
        # Each pair of a query and a column gets its own key. A query's neighbours are sorted, so
        # the first one with a key is the nearest.
        keys = self.queries * (len(classifier.biases) + 1) + columns
        _, nearest = np.unique(keys, return_index=True)
        nearest = nearest[columns[nearest] >= 0]
        return (self.queries[nearest], columns[nearest]), self.cosines[nearest]


class StoredQuery(NamedTuple):
    """The label and the vector that the index has for a query that is one of its own images."""

    label: str | None
    vector: np.ndarray


@dataclass(frozen=True)
class Shortlist:
    """Each query's best classes, best first.

    Attributes:
        labels: (queries, SHORTLIST). If there are too few classes, the rest is None.
        scores: (queries, SHORTLIST). If there are too few classes, the rest is -inf.
        sizes: The number of images in each of those classes, (queries, SHORTLIST).
        crowding: The cosine of each query's tenth neighbour, or 0 if it has fewer, (queries,).
            Where the images lie close together, a high score is weaker evidence.
    """

    labels: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    crowding: np.ndarray

    def without(self, labels: np.ndarray) -> "Shortlist":
        """Return the shortlist as if, for the query i, the index lacked the class `labels[i]`."""
        scores = np.where(self.labels == labels[:, None], -np.inf, self.scores)
        order = np.argsort(-scores, axis=1, kind="stable")
        return Shortlist(
            labels=np.take_along_axis(self.labels, order, 1),
            scores=np.take_along_axis(scores, order, 1),
            sizes=np.take_along_axis(self.sizes, order, 1),
            crowding=self.crowding,
        )

    def followed_by(self, other: "Shortlist") -> "Shortlist":
        """Return one shortlist with these queries and then those of `other`."""
        return Shortlist(
            labels=np.concatenate([self.labels, other.labels]),
            scores=np.concatenate([self.scores, other.scores]),
            sizes=np.concatenate([self.sizes, other.sizes]),
            crowding=np.concatenate([self.crowding, other.crowding]),
        )


class Namer:
    """Scores the classes for queries, and shortlists the best.

    Args:
        damping: The result of `fit_damping`.
        sums: The classes to score. With None, a query is scored only against the classes of its
            nearest images, whose sums are read from the catalogue each time.
    """

    def __init__(self, damping: np.ndarray, sums: ClassSums | None) -> None:
        self.damping = damping
        self._all_classes = None if sums is None else _LinearClassifier.of(sums, damping)

    @classmethod
    def of(cls, catalogue: Catalogue, gallery: Gallery, damping: np.ndarray) -> Self:
        return cls(damping, gallery.class_sums(catalogue, ALL_SCORED_UP_TO))

    def shortlist(
        self,
        catalogue: Catalogue,
        queries: np.ndarray,
        neighbours: Sequence[Ranking],
        stored: Sequence[StoredQuery | None],
    ) -> Shortlist:
        """Return each query's best classes.

        Args:
            queries: Unit vectors, (queries, dim).
            neighbours: Each query's nearest images. The first ten are used.
            stored: For each query, its own image in the index, or None. That image is left out of
                its class's mean.
        """
        shape = len(queries), SHORTLIST
        labels = np.full(shape, None, object)
        best_scores = np.full(shape, -np.inf)
        sizes = np.ones(shape, int)
        batch_size = self._batch_size()
        for start in range(0, len(queries), batch_size):
            batch = slice(start, start + batch_size)
            nearest = _Neighbours.of(neighbours[batch])
            classifier = self._all_classes
            if classifier is None:
                sums = catalogue.class_sums(nearest.distinct_labels)
                classifier = _LinearClassifier.of(sums, self.damping)
            scores = self._scores(classifier, queries[batch], nearest, stored[batch])

            count = min(SHORTLIST, scores.shape[1])
            top = torch.from_numpy(scores).topk(count)
            columns = top.indices.numpy()
            best_scores[batch, :count] = top.values.numpy()
            labels[batch, :count] = classifier.labels[columns]
            sizes[batch, :count] = classifier.sums.counts[columns]
        labels[best_scores == -np.inf] = None
        return Shortlist(labels, best_scores, sizes, np.array(list(map(_crowding, neighbours))))

    def _batch_size(self) -> int:
        if self._all_classes is None:
            return _QUERIES_AT_ONCE
        class_count = max(1, len(self._all_classes.biases))
        return max(64, _SCORES_AT_ONCE // class_count)

    def _scores(
        self,
        classifier: _LinearClassifier,
        queries: np.ndarray,
        nearest: _Neighbours,
        stored: Sequence[StoredQuery | None],
    ) -> np.ndarray:
        """Return the scores of one batch, (queries, classes)."""
        scores = queries @ classifier.weights.T
        scores += classifier.biases
        self._rescore_own_classes(scores, classifier, queries, stored)

        cells, cosines = nearest.best_in_each_class(classifier)
        closeness = (cosines - _COPY_FROM).clip(0) / (1 - _COPY_FROM)
        scores[cells] += _COPY_BONUS * closeness**4

        if self._all_classes is None:
            # The classifier has the classes of the whole batch's neighbours. Each query keeps only
            # those of its own neighbours, so that its answer does not depend on the batch.
            kept = scores[cells]
            scores[:] = -np.inf
            scores[cells] = kept
        return scores

    def _rescore_own_classes(
        self,
        scores: np.ndarray,
        classifier: _LinearClassifier,
        queries: np.ndarray,
        stored: Sequence[StoredQuery | None],
    ) -> None:
        """Score each stored query's own class again without the query, and update `scores`."""
        positions, columns, own_vectors = [], [], []
        for position, own in enumerate(stored):
            if own and own.label in classifier.column_of:
                positions.append(position)
                columns.append(classifier.column_of[own.label])
                own_vectors.append(own.vector)
        if not positions:
            return
        counts = classifier.sums.counts[columns] - 1
        totals = classifier.sums.totals[columns] - np.stack(own_vectors)
        # This classifier has one class for each of those queries, and needs no labels.
        rest = _LinearClassifier.of(ClassSums([], counts, totals), self.damping)
        products = np.einsum("qd,qd->q", queries[positions], rest.weights)
        scores[positions, columns] = products + rest.biases


def _crowding(neighbours: Ranking) -> float:
    if len(neighbours.matches) < NEIGHBOURS:
        return 0.0
    return neighbours.matches[NEIGHBOURS - 1].score
