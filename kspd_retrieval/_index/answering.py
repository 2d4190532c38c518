"""The last steps of a query: verifying its best classes by keypoints, where that is due, and naming it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._console import warn
from .._data import ImageSource
from .._recognition import Shortlist
from .._search import KEYPOINTS, WEIGHT_OF_SUPPORT
from .._search.rerank import depth_of
from .naming import Recogniser, leaving_out
from .records import Filter, Record
from .results import Match, Result, results_of, with_sighting
from .search import Request, reordered
from .store import Found, Store
from .verifying import DEPTH, Alignments, Verifier, nearest_of_classes, worth_verifying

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


def _reranked(matches: list[Match], found: Alignments, k: int) -> list[Match]:
    positions, scores = [], []
    for position, match in enumerate(matches[: depth_of(KEYPOINTS)]):
        if match.id in found:
            positions.append(position)
            scores.append(match.score + WEIGHT_OF_SUPPORT * (each.support if (each := found[match.id]) else 0))
        else:
            warn(f"{match.path} has gone or changed. This match is not re-ranked, and keeps its rank.")
    return reordered(matches, positions, np.array(scores))[:k]


def _references(
    store: Store, recogniser: Recogniser, asked: Asked, labels: np.ndarray, is_due: np.ndarray, only: Filter
) -> list[dict[str, str]]:
    """Return for each query and each of its `labels` that is due the nearest studio picture, or else image."""
    references = []
    for i, row in enumerate(labels):
        wanted, vector, own = set(row[is_due[i]]), asked.vectors[i], asked.own[i] if asked.own else None
        studio = {label: ids for label in wanted if (ids := recogniser.studio.get(label))}
        if only or own or any(len(ids) > 1 for ids in studio.values()):
            among = only.also("id", [id for ids in studio.values() for id in ids])
            found = nearest_of_classes(store, vector, sorted(studio), among, own)
        else:
            found = {label: id for label, (id,) in studio.items()}
        neighbours = zip(asked.neighbours.labels[i][::-1], asked.neighbours.ids[i][::-1], strict=True)
        found = {label: id for label, id in neighbours if label in wanted} | found
        references.append(found | nearest_of_classes(store, vector, sorted(wanted - found.keys()), only, own))
    return references


def _cells(support: list[dict[str, float]], shortlist: Shortlist) -> np.ndarray:
    rows = zip(support, shortlist.labels, strict=True)
    return np.array([[of_query.get(label, 0) for label in labels] for of_query, labels in rows])


def _verified(store: Store, recogniser: Recogniser, asked: Asked, request: Request) -> Answered:
    namer, calibration = recogniser.verified_namer, recogniser.calibration.verified or recogniser.calibration
    rule, left_out = calibration.rule, leaving_out(store, asked.own)
    shortlist = rivals = namer.shortlist(store, asked.vectors, asked.neighbours, left_out, bool(request.only), DEPTH)
    is_due = worth_verifying(shortlist.scores / rule.sharpness)
    references = _references(store, recogniser, asked, shortlist.labels, is_due, request.only)
    if request.only:  # A class that may not be named still counts against a look-alike, and so do its keypoints.
        rivals = namer.shortlist(store, asked.vectors, asked.neighbours, left_out, False, DEPTH)
        is_excluded = (rivals.labels[:, :, None] != shortlist.labels[:, None, :]).all(2)
        is_due = worth_verifying(rivals.scores / rule.sharpness) & is_excluded
        others = _references(store, recogniser, asked, rivals.labels, is_due, Filter())
        references = [own | other for own, other in zip(references, others, strict=True)]

    matches, ids = asked.matches, [set(each.values()) for each in references]
    if request.rerank == KEYPOINTS:
        for wanted, nearest in zip(ids, matches, strict=True):
            wanted.update(match.id for match in nearest[: depth_of(KEYPOINTS)])
    alignments = list(Verifier(store).alignments(asked.pictures, ids))  # type: ignore[arg-type]
    if request.rerank == KEYPOINTS:
        matches = [_reranked(*pair, request.k) for pair in zip(matches, alignments, strict=True)]

    support = [
        {label: each.support for label, id in of_query.items() if (each := found.get(id))}
        for of_query, found in zip(references, alignments, strict=True)
    ]
    cells = _cells(support, shortlist)
    # Where nothing has measured how sure keypoints may make an answer, they only count against the other classes.
    trust, level = (rule.trust, 0) if rule.trust else (_UNTRIED_TRUST, cells.max(1, keepdims=True))
    if request.only:
        against = rivals.scores + trust * (_cells(support, rivals) - level)
        shortlist = shortlist._replace(rival=np.fmax(shortlist.rival, np.where(is_excluded, against, -np.inf).max(1)))
    results = results_of(matches, shortlist.rescored(shortlist.scores + trust * (cells - level)), calibration)
    for i, result in enumerate(results):
        id = references[i].get(result.label or "", "")
        if alignment := alignments[i].get(id):
            results[i] = with_sighting(result, id, alignment)
    return Answered(results, support)
