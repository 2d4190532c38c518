"""Recall@k and MAP@R."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from .._console import progress
from .._data import Sample
from .._errors import KSPDError
from .neighbours import nearest
from .rerank import DEPTH

RECALL_AT = (1, 2, 4, 8)
_NEIGHBOURS_AT_ONCE = 2**22

Reorder = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""From a query's position, and its neighbours' positions and cosines, to a new order of those neighbours."""


def count_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> np.ndarray:
    """For each query, the other images of its class in the gallery."""
    sizes, labels = Counter(sample.label for sample in gallery), {sample.path: sample.label for sample in gallery}
    return np.array([sizes[query.label] - (labels.get(query.path) == query.label) for query in queries], int)


def require_positives(queries: Sequence[Sample], gallery: Sequence[Sample]) -> None:
    if not count_positives(queries, gallery).any():
        raise KSPDError(
            "No query has another readable image of its class in the gallery, so there is nothing to retrieve. "
            "Give classes with two images or more, under the same names in the queries and the gallery."
        )


def retrieval_metrics(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    reorder: Reorder | None = None,
) -> dict[str, float]:
    """A query is left out of its own results by its path. One with no positive in the gallery is not counted.

    Recall@k is the share of queries with a positive among the first k. For a query with R positives,
    MAP@R is the mean over the first R ranks of the precision there, or 0 where that rank is no positive.
    """
    require_positives(queries, gallery)
    numbers = {label: i for i, label in enumerate(dict.fromkeys(s.label for s in (*gallery, *queries)))}
    asked, held = (np.array([numbers[sample.label] for sample in samples]) for samples in (queries, gallery))
    places = {sample.path: i for i, sample in enumerate(gallery)}
    own = np.array([places.get(sample.path, -1) for sample in queries])
    positives = count_positives(queries, gallery)
    (counted,) = np.nonzero(positives)

    k = max(*RECALL_AT, DEPTH, int(positives.max()))
    step = max(1, _NEIGHBOURS_AT_ONCE // k)
    totals = np.zeros(len(RECALL_AT) + 1)
    for part in (counted[start : start + step] for start in range(0, len(counted), step)):
        found = zip(part, *nearest(query_vectors[part], gallery_vectors, k + 1), strict=True)
        for query, scores, rows in progress(found, "Ranking", len(part)):
            others = rows != own[query]
            neighbours = rows[others][:k]
            if reorder is not None:
                first = neighbours[:DEPTH]
                neighbours[:DEPTH] = first[reorder(query, first, scores[others][: len(first)])]
            hits, r = held[neighbours] == asked[query], positives[query]
            totals += [*(hits[:n].any() for n in RECALL_AT), (hits.cumsum()[:r] / np.arange(1, r + 1)) @ hits[:r] / r]
    names = [*(f"recall@{n}" for n in RECALL_AT), "map@r"]
    return dict(zip(names, (totals / len(counted)).tolist(), strict=True)) | {"queries": len(counted)}
