"""Ranks a gallery for each query, and computes recall@k and MAP@R.

A query's positives are the gallery images of its class, except those that it does not search: its
own file, or the images of its own scene (see `Sample.scene`).
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch

from .._console import progress
from .._data import Sample, classes_of, has_roles
from .._errors import KSPDError
from .neighbours import nearest

RECALL_AT = (1, 2, 4, 8)
# The ranks that Market-1501 and In-Shop report. They are added if DATA has queries and a gallery.
_OFFICIAL_RANKS = (5, 10, 20, 30, 40, 50)
KEPT_MATCHES = 4
_NEIGHBOURS_IN_A_BLOCK = 2**22


@dataclass(frozen=True)
class Reorder:
    """A re-ranker, in the form in which `rank` applies it.

    Attributes:
        depth: How many of each query's first neighbours are put in a new order.
        order: It takes the positions of n queries, of shape (n,), and their neighbours' positions
            in the gallery and cosines, both (n, k). It returns a permutation of each row, (n, k).
    """

    depth: int
    order: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Ranking:
    """The result of ranking a gallery. A query with no positives is not counted.

    Attributes:
        metrics: Each metric's mean over the counted queries, and under "queries" their number.
        matches: Each query's first matches, as positions in the gallery, of shape (queries,
            KEPT_MATCHES). A missing match is -1, as are all those of a query that was not counted.
        outcomes: Each metric's value for each query, or NaN for one that was not counted.
    """

    metrics: dict[str, float]
    matches: np.ndarray
    outcomes: dict[str, np.ndarray]


def _scenes(queries: Sequence[Sample], gallery: Sequence[Sample]) -> tuple[list[object], list[object]]:
    """Return a value for each query and each gallery image. A query does not search those that have its value."""
    of_queries: dict[object, object] = {query.path: query.scene or query.path for query in queries}
    of_gallery = [of_queries.get(image.path) or image.scene or image.path for image in gallery]
    return [of_queries[query.path] for query in queries], of_gallery


def count_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """Return the number of positives of each query."""
    query_scenes, gallery_scenes = _scenes(queries, gallery)
    labels = [sample.label for sample in gallery]
    in_class, in_scene = Counter(labels), Counter(zip(gallery_scenes, labels, strict=True))
    asked = zip(query_scenes, queries, strict=True)
    return np.array([in_class[query.label] - in_scene[scene, query.label] for scene, query in asked], int)


def can_rank(queries: Sequence[Sample], gallery: Sequence[Sample]) -> bool:
    """Return whether the gallery has several classes, and a positive for some query."""
    return len(classes_of(gallery)) > 1 and bool(count_positives(queries, gallery).any())


def require_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """Return the number of positives of each query. Raise if `can_rank` would be false."""
    positives = count_positives(queries, gallery)
    if not positives.any():
        raise KSPDError(
            "No query has another readable image of its class in the gallery, outside its own scene, so there is "
            "nothing to retrieve. Give classes with two images or more, under the same names in "
            "the queries and the gallery."
        )
    if len(classes_of(gallery)) < 2:
        raise KSPDError(
            f"The gallery's only class is {gallery[0].label!r}, so no match could be wrong. "
            "Add images of other classes."
        )
    return positives


def _blocks(depths: np.ndarray, excluded: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the positions of the queries, in blocks that can be searched together.

    The depths in a block are within a factor of two, so that one large class does not make every
    query search deep. All of a block's queries exclude the same number of images.

    Args:
        depths: How many neighbours each query needs. A query that needs none is in no block.
        excluded: How many gallery images each query must not search.
    """
    (counted,) = np.nonzero(depths)
    # One key encodes both numbers, since the logarithm is always under 64.
    keys = np.ceil(np.log2(depths[counted])) + 64 * excluded[counted]
    for key in np.unique(keys):
        members = counted[keys == key]
        size = max(1, _NEIGHBOURS_IN_A_BLOCK // depths[members].max())
        yield from np.split(members, range(size, len(members), size))


def _outcomes(hits: np.ndarray, positives: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the value of each named metric for each query, of shape (names, queries).

    Args:
        hits: Whether the match at each rank has the query's class, of shape (queries, ranks).
        positives: The number of positives of each query.
    """

    def average_precision(counted_hits: np.ndarray) -> np.ndarray:
        queries, ranks = np.nonzero(counted_hits)
        # `queries` is sorted, so `searchsorted` finds where each query's hits begin.
        hits_so_far = np.arange(1, len(queries) + 1) - np.searchsorted(queries, queries)
        precisions = hits_so_far / (ranks + 1)
        return np.bincount(queries, precisions, minlength=len(hits)) / positives

    def outcome(name: str) -> np.ndarray:
        if name == "map":
            return average_precision(hits)
        if name == "map@r":
            within_r = np.arange(hits.shape[1]) < positives[:, None]
            return average_precision(hits & within_r)
        k = int(name.removeprefix("recall@"))
        return np.asarray(hits[:, :k].any(1))

    return np.stack(list(map(outcome, names)))


def _numbered(
    of_queries: Iterable[object],
    of_gallery: Iterable[object],
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the values by numbers, so that equal values get the same number in both arrays."""
    numbers: dict[object, int] = {}
    gallery_numbers = [numbers.setdefault(value, len(numbers)) for value in of_gallery]
    query_numbers = [numbers.setdefault(value, len(numbers)) for value in of_queries]
    return np.array(query_numbers), np.array(gallery_numbers)


def rank(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
    device: torch.device | None = None,
) -> Ranking:
    """Rank the gallery for each query, by the cosines of their unit vectors.

    Recall@k is the share of queries that have a positive among their first k matches.

    For a query with R positives, MAP@R is a mean over the first R ranks. A rank with a positive
    contributes the precision up to there, and any other rank contributes 0.

    If the queries have roles and scenes, there is also `map`: the mean of the precision at each positive,
    over the whole ranking.
    """
    positives = require_positives(queries, gallery)
    label_of = attrgetter("label")
    query_labels, gallery_labels = _numbered(map(label_of, queries), map(label_of, gallery))
    query_scenes, gallery_scenes = _numbered(*_scenes(queries, gallery))
    scene_sizes = np.bincount(gallery_scenes, minlength=query_scenes.max() + 1)
    excluded = scene_sizes[query_scenes]

    ranks = set(RECALL_AT)
    if has_roles(queries):
        ranks.update(_OFFICIAL_RANKS)
    names = [*(f"recall@{k}" for k in sorted(ranks)), "map@r"]
    min_depth = max(ranks)
    if any(query.scene and query.role for query in queries):
        names.append("map")
        min_depth = len(gallery)
    elif reorder is not None:
        min_depth = max(min_depth, reorder.depth)
    depths = np.where(positives, np.maximum(positives, min_depth), 0)

    values = np.full((len(names), len(queries)), np.nan)
    matches = np.full((len(queries), KEPT_MATCHES), -1)
    for block in progress(list(_blocks(depths, excluded)), "Ranking"):
        depth = int(depths[block].max())
        spare = int(excluded[block[0]])
        cosines, found = nearest(query_vectors[block], gallery_vectors, depth + spare, device)
        if spare:
            # Move the excluded images to the end, and cut that many off. A query that did not find
            # all of them, as can happen among many equal images, loses its last matches instead.
            is_excluded = gallery_scenes[found] == query_scenes[block, None]
            kept = np.argsort(is_excluded, axis=1, kind="stable")[:, :-spare]
            cosines = np.take_along_axis(cosines, kept, 1)
            found = np.take_along_axis(found, kept, 1)
        if reorder is not None:
            candidates = found[:, : reorder.depth]
            order = reorder.order(block, candidates, cosines[:, : reorder.depth])
            found[:, : reorder.depth] = np.take_along_axis(candidates, order, 1)
        hits = gallery_labels[found] == query_labels[block, None]
        values[:, block] = _outcomes(hits, positives[block], names)
        matches[block, : found.shape[1]] = found[:, :KEPT_MATCHES]

    outcomes = dict(zip(names, values, strict=True))
    metrics = {name: float(np.nanmean(per_query)) for name, per_query in outcomes.items()}
    metrics["queries"] = int(np.count_nonzero(positives))
    return Ranking(metrics, matches, outcomes)


def retrieval_metrics(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
    device: torch.device | None = None,
) -> dict[str, float]:
    """Return only the metrics of `rank`."""
    return rank(queries, query_vectors, gallery, gallery_vectors, reorder, device).metrics
