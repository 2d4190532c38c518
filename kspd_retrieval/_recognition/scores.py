"""Scores the classes for a query by a `Rule`, and shortlists the best."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple, Self

import numpy as np

from .._search import inner_products
from .rules import Rule

NEIGHBOURS = 10  # How many of a query's nearest images are used to name it.
SHORTLIST = 8  # How many of a query's best classes get a probability.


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

    @property
    def means(self) -> np.ndarray:
        return self.totals / self.counts.clip(1).astype(np.float32)[:, None]


class LeftOut(NamedTuple):
    """Stored images that one query must not be compared with: their class, their number and their vectors' sum."""

    query: int
    label: str
    images: int
    total: np.ndarray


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
        labels: (queries, length). If there are too few classes, the rest is None.
        scores: (queries, length). If there are too few classes, the rest is -inf.
        sizes: The number of images in each of those classes, (queries, length).
        crowding: See `Neighbours`, (queries,).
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

    def rescored(self, scores: np.ndarray) -> "Shortlist":
        """Sort the classes by other scores, and keep as many as get a probability."""
        order = np.argsort(-scores, axis=1, kind="stable")[:, :SHORTLIST]
        labels, scores, sizes = (np.take_along_axis(array, order, 1) for array in (self.labels, scores, self.sizes))
        return Shortlist(labels, scores, sizes, self.crowding, self.rival)


class Classifier:
    """Scores the classes of `sums`. `learned` has the labels of those that the model was trained on."""

    def __init__(self, sums: ClassSums, rule: Rule, learned: Collection[str | None] = ()) -> None:
        self._sums, self._rule = sums, rule
        self._is_learned = np.array([label in learned for label in sums.labels], bool)
        self._weights, self._biases = self._layer(sums, self._is_learned)
        self._labels = np.array(sums.labels, object)
        self._column_of = {label: column for column, label in enumerate(sums.labels)}

    def _layer(self, sums: ClassSums, is_learned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights, biases = self._rule.layer(sums, is_learned)
        return weights.astype(np.float32), np.where(sums.counts > 0, biases, -np.inf).astype(np.float32)

    def scores(
        self, queries: np.ndarray, neighbours: Neighbours | None = None, left_out: Sequence[LeftOut] = ()
    ) -> np.ndarray:
        """Return each query's score for each class, (queries, classes). The queries are unit vectors."""
        queries = self._rule.prepared(queries)
        scores = inner_products(queries, self._weights)
        scores += self._biases
        if counted := [each for each in left_out if each.label in self._column_of]:
            positions, labels, counts, totals = map(list, zip(*counted, strict=True))
            columns = [self._column_of[label] for label in labels]
            rest = ClassSums(labels, self._sums.counts[columns] - counts, self._sums.totals[columns] - np.stack(totals))
            weights, biases = self._layer(rest, self._is_learned[columns])
            scores[positions, columns] = np.vecdot(queries[positions], weights) + biases
        if neighbours is not None:
            self._favour_copies(scores, neighbours)
        return scores

    def _favour_copies(self, scores: np.ndarray, neighbours: Neighbours) -> None:
        bonuses = self._rule.copy_bonus(neighbours.cosines)
        queries, ranks = np.nonzero(bonuses)
        columns = self._columns_of(neighbours.labels[queries, ranks])
        # Neighbours are sorted, so the first of a query and a class is the nearest.
        _, first = np.unique(queries * (len(self._labels) + 1) + columns, return_index=True)
        first = first[columns[first] >= 0]
        scores[queries[first], columns[first]] += bonuses[queries[first], ranks[first]]

    def among(self, neighbours: Neighbours) -> np.ndarray:
        """Return which classes are among each query's neighbours, (queries, classes)."""
        columns = self._columns_of(neighbours.labels)
        is_among = np.zeros((len(columns), len(self._labels) + 1), bool)  # The last column takes the -1.
        np.put_along_axis(is_among, columns, True, 1)
        return is_among[:, :-1]

    def shortlist(
        self, scores: np.ndarray, length: int, neighbours: Neighbours | None = None, allowed: np.ndarray | None = None
    ) -> Shortlist:
        """Return each query's best classes, of those that are `allowed`, (queries, classes). This spoils `scores`."""
        rival = np.full(len(scores), -np.inf)
        if allowed is not None:
            rival = scores.max(1, where=~allowed, initial=-np.inf).astype(float)
            scores = np.where(allowed, scores, -np.inf)

        shape, queries = (len(scores), length), np.arange(len(scores))
        labels, best_scores, sizes = np.full(shape, None, object), np.full(shape, -np.inf), np.ones(shape, int)
        for rank in range(min(length, len(self._labels))):  # A few passes of argmax are quicker than a partition.
            columns = scores.argmax(1)
            labels[:, rank] = self._labels[columns]
            best_scores[:, rank] = scores[queries, columns]
            sizes[:, rank] = self._sums.counts[columns].clip(1)
            scores[queries, columns] = -np.inf
        labels[best_scores == -np.inf] = None
        crowding = np.zeros(len(scores)) if neighbours is None else neighbours.crowding
        return Shortlist(labels, best_scores, sizes, crowding, rival)

    def _columns_of(self, labels: np.ndarray) -> np.ndarray:
        """Return each label's column in the scores, or -1."""
        columns = map(self._column_of.get, labels.ravel().tolist(), repeat(-1))
        return np.fromiter(columns, int, labels.size).reshape(labels.shape)
