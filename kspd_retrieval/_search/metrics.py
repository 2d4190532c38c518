"""Recall@k and MAP@R, for blocks of queries at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from .._console import progress
from .._data import Sample
from .._errors import KSPDError
from .neighbours import nearest

RECALL_AT = (1, 2, 4, 8)
KEPT_MATCHES = 4
_NEIGHBOURS_IN_A_BLOCK = 2**22


@dataclass(frozen=True)
class Reorder:
    """A new order for each query's first `depth` neighbours.

    `order` takes n queries' positions, and their neighbours' positions and cosines, (n, k), and orders each row.
    """

    depth: int
    order: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Ranking:
    """The metrics, and each query's first matches as positions in the gallery, (queries, KEPT_MATCHES).

    A match that is missing is -1, as are all those of a query that was not counted.

    Attributes:
        outcomes: Each metric's value for each query, or NaN for one that was not counted.
    """

    metrics: dict[str, float]
    matches: np.ndarray
    outcomes: dict[str, np.ndarray]


def count_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """For each query, the other images of its class in the gallery."""
    sizes, labels = Counter(sample.label for sample in gallery), {sample.path: sample.label for sample in gallery}
    return np.array([sizes[query.label] - (labels.get(query.path) == query.label) for query in queries], int)


def require_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """Returns what `count_positives` does."""
    if not (positives := count_positives(queries, gallery)).any():
        raise KSPDError(
            "No query has another readable image of its class in the gallery, so there is nothing to retrieve. "
            "Give classes with two images or more, under the same names in the queries and the gallery."
        )
    return positives


def _blocks(depths: np.ndarray, in_gallery: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of the queries whose depth is not 0, in blocks that need about as many neighbours.

    So one large class makes only its own queries search deep.
    """
    (counted,) = np.nonzero(depths)
    kinds = 2 * np.ceil(np.log2(depths[counted])) + in_gallery[counted]
    for kind in np.unique(kinds):
        members = counted[kinds == kind]
        size = max(1, _NEIGHBOURS_IN_A_BLOCK // depths[members].max())
        yield from np.split(members, range(size, len(members), size))


def _others(
    queries: np.ndarray, own: np.ndarray, gallery: np.ndarray, depth: int, device: torch.device | None
) -> tuple[np.ndarray, np.ndarray]:
    """Cosines and positions of the nearest. Either no query is in the gallery, or each is, at its `own` position."""
    if own[0] < 0:
        return nearest(queries, gallery, depth, device)
    cosines, found = nearest(queries, gallery, depth + 1, device)
    dropped = found == own[:, None]
    dropped[~dropped.any(1), -1] = True  # Among many equal images, a query may not find itself.
    return cosines[~dropped].reshape(len(own), -1), found[~dropped].reshape(len(own), -1)


def _outcomes(hits: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """Each metric for each query of a block. `hits` says for each query and rank whether the class is right."""
    queries, ranks = np.nonzero(hits & (np.arange(hits.shape[1]) < positives[:, None]))
    so_far = np.arange(1, len(queries) + 1) - np.searchsorted(queries, queries)  # A query's hits up to this one.
    precision = np.bincount(queries, so_far / (ranks + 1), len(hits)) / positives
    return np.stack([*(hits[:, :k].any(1) for k in RECALL_AT), precision])


def rank(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
    device: torch.device | None = None,
) -> Ranking:
    """A query is left out of its own results by its path. One with no positive in the gallery is not counted.

    Recall@k is the share of queries with a positive among the first k. For a query with R positives,
    MAP@R is the mean over the first R ranks of the precision there, or 0 where that rank is no positive.
    """
    positives = require_positives(queries, gallery)
    numbers = {label: i for i, label in enumerate(dict.fromkeys(s.label for s in (*gallery, *queries)))}
    asked, held = (np.array([numbers[sample.label] for sample in samples]) for samples in (queries, gallery))
    places = {sample.path: i for i, sample in enumerate(gallery)}
    own = np.array([places.get(sample.path, -1) for sample in queries])
    depths = np.where(positives, np.maximum(positives, reorder.depth if reorder else max(RECALL_AT)), 0)

    names = [*(f"recall@{k}" for k in RECALL_AT), "map@r"]
    values, matches = np.full((len(names), len(queries)), np.nan), np.full((len(queries), KEPT_MATCHES), -1)
    for block in progress(list(_blocks(depths, own >= 0)), "Ranking"):
        cosines, found = _others(query_vectors[block], own[block], gallery_vectors, int(depths[block].max()), device)
        if reorder is not None:
            first = found[:, : reorder.depth]
            first[:] = np.take_along_axis(first, reorder.order(block, first, cosines[:, : reorder.depth]), 1)
        values[:, block] = _outcomes(held[found] == asked[block, None], positives[block])
        matches[block, : found.shape[1]] = found[:, :KEPT_MATCHES]

    outcomes = dict(zip(names, values, strict=True))
    metrics = {name: float(np.nanmean(each)) for name, each in outcomes.items()}
    return Ranking(metrics | {"queries": int(np.count_nonzero(positives))}, matches, outcomes)


def retrieval_metrics(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
    device: torch.device | None = None,
) -> dict[str, float]:
    """The metrics of `rank`."""
    return rank(queries, query_vectors, gallery, gallery_vectors, reorder, device).metrics
