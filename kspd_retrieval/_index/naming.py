"""Scoring the classes for a query. docs/mathematics.md explains the rule, under "Naming a query"."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple, Self

import numpy as np
import torch

from .catalogue import Catalogue, Gallery, Ranking
from .class_sums import ClassSums

NEIGHBOURS = 10
SHORTLIST = 8
# With more classes than this, only those of a query's nearest images are scored.
ALL_SCORED_UP_TO = 10_000
_SCORES_AT_ONCE, _SHORTLISTED_AT_ONCE = 2**18, 32

# The terms' weights, in log odds. `python -m benchmarks.naming_weights` fits them.
COSINE, DOT, DAMPED, SMALLNESS, TIGHTNESS = 20.3, -11.0, 16.9, 2.4, 0.8
NONE, CROWDING = 6.5, 5.6
# A class gains up to this much as its nearest image's cosine goes from there to 1, so that a copy takes its label.
_COPY_BONUS, _COPY_FROM = 40.0, 0.9

_DAMPED_DIRECTIONS, _DAMPING, _LEAST_KEPT = 64, 3.0, 1 / 64


def fit_damping(vectors: np.ndarray) -> np.ndarray:
    """Rows D such that x - DᵀDx is x with less of the directions in which these vectors are strongest."""
    from sklearn.utils.extmath import randomized_svd

    count, dim = vectors.shape
    _, lengths, directions = randomized_svd(vectors, min(_DAMPED_DIRECTIONS, count, dim), random_state=0)
    kept = np.maximum(1 / (1 + _DAMPING * dim * lengths**2 / count), _LEAST_KEPT)
    return (np.sqrt(1 - kept)[:, None] * directions).astype(np.float32)


def class_terms(sums: ClassSums, damping: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The terms of each class's score: three vectors that are multiplied with the query, and two numbers."""
    counts = sums.counts.clip(1).astype(np.float32)
    means = sums.totals / counts[:, None]
    damped = means - (means @ damping.T) @ damping
    lengths, damped_lengths = (np.sqrt(np.einsum("cd,cd->c", means, x).clip(1e-12)) for x in (means, damped))
    return [means / lengths[:, None], means, damped / damped_lengths[:, None]], [counts**-0.5, lengths]


@dataclass(frozen=True)
class _Classes:
    """A query's score for a class is its product with a row of `weights`, plus a bias."""

    sums: ClassSums
    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def of(cls, sums: ClassSums, damping: np.ndarray) -> Self:
        (unit, mean, damped), (smallness, tightness) = class_terms(sums, damping)
        biases = np.where(sums.counts > 0, SMALLNESS * smallness + TIGHTNESS * tightness, -np.inf)
        return cls(sums, COSINE * unit + DOT * mean + DAMPED * damped, biases)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.array(self.sums.labels, object)

    @cached_property
    def column_of(self) -> dict[str | None, int]:
        return {label: column for column, label in enumerate(self.sums.labels)}


class _Neighbours(NamedTuple):
    """The ten nearest images of many queries, in a row. `queries` says whose each is."""

    queries: np.ndarray
    labels: list[str | None]
    cosines: np.ndarray

    @classmethod
    def of(cls, rankings: Sequence[Ranking]) -> Self:
        nearest = [ranking.matches[:NEIGHBOURS] for ranking in rankings]
        queries, matches = np.repeat(np.arange(len(nearest)), list(map(len, nearest))), list(chain(*nearest))
        return cls(queries, [match.label for match in matches], np.array([match.score for match in matches]))

    @property
    def distinct_labels(self) -> set[str]:
        return {label for label in self.labels if label is not None}

    def best_in_each_class(self, classes: _Classes) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
        """The places in the scores, (queries, classes), that have a neighbour, and the nearest one's cosine."""
        columns = np.fromiter(map(classes.column_of.get, self.labels, repeat(-1)), int)
        _, firsts = np.unique(self.queries * (len(classes.biases) + 1) + columns, return_index=True)
        firsts = firsts[columns[firsts] >= 0]
        return (self.queries[firsts], columns[firsts]), self.cosines[firsts]


class Stored(NamedTuple):
    """The image in the index that a query is."""

    label: str | None
    vector: np.ndarray


@dataclass(frozen=True)
class Shortlist:
    """Each query's best classes, the best first.

    Attributes:
        labels, scores, sizes: (queries, SHORTLIST). An empty place has the label None and the score -inf.
        crowding: The cosine of each query's tenth neighbour. Where images lie densely, a high score says less.
    """

    labels: np.ndarray
    scores: np.ndarray
    sizes: np.ndarray
    crowding: np.ndarray

    def without(self, labels: np.ndarray) -> "Shortlist":
        """As if the index lacked, for each query, the class of that label."""
        scores = np.where(self.labels == labels[:, None], -np.inf, self.scores)
        order = np.argsort(-scores, axis=1, kind="stable")
        ranked = [np.take_along_axis(x, order, 1) for x in (self.labels, scores, self.sizes)]
        return Shortlist(ranked[0], ranked[1], ranked[2], self.crowding)


class Namer:
    """Scores the classes of `sums`. With none given, it reads those that a query needs from the catalogue."""

    def __init__(self, damping: np.ndarray, sums: ClassSums | None) -> None:
        self.damping = damping
        self._all = None if sums is None else _Classes.of(sums, damping)

    @classmethod
    def of(cls, catalogue: Catalogue, gallery: Gallery, damping: np.ndarray) -> Self:
        return cls(damping, gallery.class_sums(catalogue, ALL_SCORED_UP_TO))

    def shortlist(
        self, catalogue: Catalogue, queries: np.ndarray, neighbours: Sequence[Ranking], selves: Sequence[Stored | None]
    ) -> Shortlist:
        """`neighbours` has each query's ten nearest images. A query's stored self is left out of its class."""
        labels = np.full((len(queries), SHORTLIST), None, object)
        best, sizes = np.full(labels.shape, -np.inf), np.ones(labels.shape, int)
        step = max(64, _SCORES_AT_ONCE // max(1, len(self._all.biases))) if self._all else _SHORTLISTED_AT_ONCE
        for start in range(0, len(queries), step):
            part = slice(start, start + step)
            near = _Neighbours.of(neighbours[part])
            classes = self._all or _Classes.of(catalogue.class_sums(near.distinct_labels), self.damping)
            scores = queries[part] @ classes.weights.T
            scores += classes.biases
            self._leave_out(scores, classes, queries[part], selves[part])
            places, cosines = near.best_in_each_class(classes)
            scores[places] += _COPY_BONUS * ((cosines - _COPY_FROM).clip(0) / (1 - _COPY_FROM)) ** 4
            if self._all is None:  # The other queries' classes must not change this one's answer.
                kept, scores[:] = scores[places], -np.inf
                scores[places] = kept
            values, columns = (x.numpy() for x in torch.from_numpy(scores).topk(min(SHORTLIST, scores.shape[1])))
            place = part, slice(values.shape[1])
            best[place], labels[place] = values, classes.labels[columns]
            sizes[place] = classes.sums.counts[columns]
        labels[best == -np.inf] = None
        crowding = [r.matches[NEIGHBOURS - 1].score if len(r.matches) >= NEIGHBOURS else 0.0 for r in neighbours]
        return Shortlist(labels, best, sizes, np.array(crowding))

    def _leave_out(
        self, scores: np.ndarray, classes: _Classes, queries: np.ndarray, selves: Sequence[Stored | None]
    ) -> None:
        stored = {i: own for i, own in enumerate(selves) if own and own.label in classes.column_of}
        if not stored:
            return
        rows, columns = list(stored), [classes.column_of[own.label] for own in stored.values()]
        totals = classes.sums.totals[columns] - np.stack([own.vector for own in stored.values()])
        rest = _Classes.of(ClassSums([], classes.sums.counts[columns] - 1, totals), self.damping)
        scores[rows, columns] = np.einsum("qd,qd->q", queries[rows], rest.weights) + rest.biases
