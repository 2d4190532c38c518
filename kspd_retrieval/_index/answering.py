"""The last steps of a query: verifying its best classes by keypoints, where that is due, and naming it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._data import ImageSource
from .._matching import Alignment
from .._search import KEYPOINTS, WEIGHT_OF_SUPPORT
from .naming import Recogniser, leaving_out
from .records import Record
from .results import Match, Result, results_of, with_sighting
from .search import Request, reordered
from .store import Found, Store
from .verifying import DEPTH, Verifier, nearest_of_classes, worth_verifying

_UNTRIED_TRUST = 16.0  # For `rerank="keypoints"` in an index that is not calibrated for them.


class Asked(NamedTuple):
    """Queries that have been searched for. Each field has an entry for each.

    `own` is empty if no query has one, and `pictures` if none is to be verified.
    """

    vectors: np.ndarray
    pictures: Sequence[ImageSource | None]
    own: Sequence[Record | None]
    matches: list[list[Match]]
    neighbours: Found

    def at(self, rows: list[int]) -> "Asked":
        pictures, own, matches = ([each[i] for i in rows if each] for each in self[1:4])
        return Asked(self.vectors[rows], pictures, own, matches, self.neighbours.at(rows))  # type: ignore[arg-type]


class Answered(NamedTuple):
    """Each query's result, and what keypoints say for its classes, by their labels."""

    results: list[Result]
    support: list[dict[str, float]]


def answer(store: Store, recogniser: Recogniser, asked: Asked, request: Request) -> Answered:
    """Name the queries. Those that are vectors have no keypoints, and get the calibration that expects none."""
    seen = [i for i, picture in enumerate(asked.pictures) if picture is not None]
    if seen and len(seen) == len(asked.vectors):
        return _verified(store, recogniser, asked, request)

    left_out = leaving_out(store, asked.own)
    shortlist = recogniser.namer.shortlist(store, asked.vectors, asked.neighbours, left_out, bool(request.only))
    results = results_of(asked.matches, shortlist, recogniser.calibration)
    support: list[dict[str, float]] = [{}] * len(results)
    if seen:
        for i, result, found in zip(seen, *_verified(store, recogniser, asked.at(seen), request), strict=True):
            results[i], support[i] = result, found
    return Answered(results, support)


def _reranked(matches: list[Match], found: dict[str, Alignment], k: int) -> list[Match]:
    scores = [
        match.score + WEIGHT_OF_SUPPORT * (found[match.id].support if match.id in found else 0) for match in matches
    ]
    return reordered(matches, range(len(matches)), np.array(scores))[:k]


def _verified(store: Store, recogniser: Recogniser, asked: Asked, request: Request) -> Answered:
    namer, calibration = recogniser.verified_namer, recogniser.calibration.verified or recogniser.calibration
    left_out = leaving_out(store, asked.own)
    shortlist = namer.shortlist(store, asked.vectors, asked.neighbours, left_out, bool(request.only), DEPTH)
    is_due = worth_verifying(shortlist.scores / calibration.rule.sharpness)
    references = [
        nearest_of_classes(store, vector, labels[due].tolist(), request.only, asked.own[i] if asked.own else None)
        for i, (vector, labels, due) in enumerate(zip(asked.vectors, shortlist.labels, is_due, strict=True))
    ]
    matches, ids = asked.matches, [set(each.values()) for each in references]
    if request.rerank == KEYPOINTS:
        ids = [each | {match.id for match in found} for each, found in zip(ids, matches, strict=True)]
    alignments = list(Verifier(store).alignments(asked.pictures, ids))  # type: ignore[arg-type]
    if request.rerank == KEYPOINTS:
        matches = [_reranked(*pair, request.k) for pair in zip(matches, alignments, strict=True)]

    support = [
        {label: found[id].support for label, id in of_query.items() if id in found}
        for of_query, found in zip(references, alignments, strict=True)
    ]
    cells = np.array(
        [[each.get(label, 0) for label in row] for each, row in zip(support, shortlist.labels, strict=True)]
    )
    if calibration.rule.trust:
        scores = shortlist.scores + calibration.rule.trust * cells
    else:  # Nothing has measured how sure keypoints may make it. So they only count against the other classes.
        scores = shortlist.scores + _UNTRIED_TRUST * (cells - cells.max(1, keepdims=True))
    results = results_of(matches, shortlist.rescored(scores), calibration)
    for i, result in enumerate(results):
        if (id := references[i].get(result.label or "")) in alignments[i]:
            results[i] = with_sighting(result, id, alignments[i][id])
    return Answered(results, support)
