"""Scoring the classes for a query. docs/mathematics.md derives the rule, under "Naming a query"."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from .catalogue import Catalogue
from .class_sums import ClassSums
from .results import Match
from .searcher import Ranking

NEIGHBOURS = 10
SHORTLIST = 8
# With more classes than this, only those of a query's nearest images are scored.
ALL_SCORED_UP_TO = 10_000
_SCORES_AT_ONCE, _SHORTLISTED_AT_ONCE = 2**18, 32

# The terms' weights, in log odds. `python -m benchmarks.naming_weights` fits them.
COSINE, DOT, DAMPED, SMALLNESS, TIGHTNESS = 19.2, -10.3, 15.7, 2.9, -2.0
NONE, CROWDING = 3.9, 5.3
# A class gains up to this much as its nearest image's cosine goes from there to 1, so that a copy takes its label.
_COPY_BONUS, _COPY_FROM = 16.0, 0.9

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
    def column_of(self) -> dict[str | None, int]:
        return {label: column for column, label in enumerate(self.sums.labels)}


class Stored(NamedTuple):
    """The image in the index that a query is."""

    label: str | None
    vector: np.ndarray


@dataclass(frozen=True)
class Shortlist:
    """Each query's best classes, the best first.

    Attributes:
        labels, scores: (queries, SHORTLIST). An empty place has None and -inf.
        none: The score of "none of the classes", (queries,).
    """

    labels: np.ndarray
    scores: np.ndarray
    none: np.ndarray


def crowding(neighbours: Sequence[Ranking]) -> np.ndarray:
    """The cosine of each query's tenth neighbour. Where images lie densely, a high cosine says less."""
    return np.array([r.matches[NEIGHBOURS - 1].score if len(r.matches) >= NEIGHBOURS else 0.0 for r in neighbours])


class Namer:
    """Scores the classes of `sums`. With none given, it reads those that a query needs from the catalogue."""

    def __init__(self, damping: np.ndarray, sums: ClassSums | None) -> None:
        self.damping = damping
        self._all = None if sums is None else _Classes.of(sums, damping)

    @classmethod
    def of(cls, catalogue: Catalogue, damping: np.ndarray) -> Self:
        if not catalogue.is_current:
            return cls(damping, ClassSums.of(catalogue.labelled_vectors(), catalogue.settings.dim))
        return cls(damping, catalogue.classes.read() if len(catalogue.classes) <= ALL_SCORED_UP_TO else None)

    def shortlist(
        self, catalogue: Catalogue, queries: np.ndarray, neighbours: Sequence[Ranking], selves: Sequence[Stored | None]
    ) -> Shortlist:
        """`neighbours` has each query's ten nearest images. A query's stored self is left out of its class."""
        labels = np.full((len(queries), SHORTLIST), None, object)
        best = np.full(labels.shape, -np.inf)
        step = max(64, _SCORES_AT_ONCE // max(1, len(self._all.biases))) if self._all else _SHORTLISTED_AT_ONCE
        for start in range(0, len(queries), step):
            part = slice(start, start + step)
            nearest = [ranking.matches[:NEIGHBOURS] for ranking in neighbours[part]]
            classes = self._all or self._classes_among(catalogue, nearest)
            scores = queries[part] @ classes.weights.T
            scores += classes.biases
            self._leave_out(scores, classes, queries[part], selves[part])
            _favour_copies(scores, classes, nearest)
            if self._all is None:
                _keep_only_neighbours(scores, classes, nearest)
            values, columns = (x.numpy() for x in torch.from_numpy(scores).topk(min(SHORTLIST, scores.shape[1])))
            place = part, slice(values.shape[1])
            best[place], labels[place] = values, np.array(classes.sums.labels, object)[columns]
        labels[best == -np.inf] = None
        return Shortlist(labels, best, NONE + CROWDING * crowding(neighbours))

    def _classes_among(self, catalogue: Catalogue, nearest: Sequence[Sequence[Match]]) -> _Classes:
        labels = {match.label for matches in nearest for match in matches if match.label is not None}
        return _Classes.of(catalogue.classes.read(labels), self.damping)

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


def _favour_copies(scores: np.ndarray, classes: _Classes, nearest: Sequence[Sequence[Match]]) -> None:
    for query, matches in enumerate(nearest):
        if matches and matches[0].score > _COPY_FROM:
            best = {match.label: match.score for match in reversed(matches) if match.label is not None}
            for label, cosine in best.items():
                likeness = max(0.0, cosine - _COPY_FROM) / (1 - _COPY_FROM)
                scores[query, classes.column_of[label]] += _COPY_BONUS * likeness**2


def _keep_only_neighbours(scores: np.ndarray, classes: _Classes, nearest: Sequence[Sequence[Match]]) -> None:
    """So that a query's answer does not depend on the others in its batch."""
    near = np.zeros(scores.shape, bool)
    for query, matches in enumerate(nearest):
        near[query, [classes.column_of[match.label] for match in matches if match.label is not None]] = True
    scores[~near] = -np.inf
