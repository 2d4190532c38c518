"""Finds exact nearest neighbours among unit vectors, by their inner products."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from .._linalg import product
from .faiss_library import faiss

# With these sizes, a block of scores takes at most 1 GB of a GPU's memory.
_QUERIES_AT_ONCE = 2**11
_VECTORS_AT_ONCE = 2**17
# Larger blocks than these would come fresh from the system each time, which costs as much as filling them.
_VALUES_IN_A_SCAN = 7_000_000
_LARGE_PRODUCT = 2**29  # In multiplications.
_FOLDS = 16

Nearest = tuple[np.ndarray, np.ndarray]
"""Scores and rows, both of shape (queries, k), best first. A missing neighbour has the row -1."""


def no_neighbours(query_count: int) -> Nearest:
    return np.empty((query_count, 0), np.float32), np.empty((query_count, 0), np.int64)


def nearest(
    queries: np.ndarray,
    vectors: np.ndarray,
    k: int,
    device: torch.device | None = None,
) -> Nearest:
    """Return each query's k nearest rows of `vectors`, or all of them if there are fewer.

    The shapes are (queries, dim) and (vectors, dim). On a CUDA `device` torch does the search, and
    otherwise FAISS does it on the CPU.
    """
    if device is not None and device.type == "cuda":
        return nearest_by_torch(queries, vectors, k, device)
    return faiss.knn(queries, vectors, min(k, len(vectors)), faiss.METRIC_INNER_PRODUCT)


def nearest_by_torch(
    queries: np.ndarray,
    vectors: np.ndarray,
    k: int,
    device: torch.device,
) -> Nearest:
    """Do what `nearest` does, with torch. Unlike FAISS on a GPU, this has no limit on k."""
    best = no_neighbours(len(queries))
    query_blocks = torch.tensor(queries, device=device).split(_QUERIES_AT_ONCE)
    # The vectors are the outer loop, so that each is sent to the device only once.
    for start in range(0, len(vectors), _VECTORS_AT_ONCE):
        chunk = torch.tensor(vectors[start : start + _VECTORS_AT_ONCE], device=device)
        count = min(k, len(chunk))
        tops = [product(block[None], chunk.T[None])[0].topk(count) for block in query_blocks]
        scores = torch.cat([top.values for top in tops]).cpu().numpy()
        rows = torch.cat([top.indices for top in tops]).cpu().numpy() + start
        best = merge([best, (scores, rows)], k) if start else (scores, rows)
    return best


def merge(parts: Iterable[Nearest], k: int) -> Nearest:
    """Combine several results for the same queries, and keep each query's best k."""
    all_scores, all_rows = zip(*parts, strict=True)
    scores = np.concatenate(all_scores, 1)
    rows = np.concatenate(all_rows, 1)
    missing_last = np.where(rows < 0, -np.inf, scores)
    order = np.argsort(-missing_last, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


def best_of_each_group(found: Nearest, groups: np.ndarray, k: int) -> Nearest:
    """Keep each query's first row of each of its first k groups. `groups` has the group of each row in `found`."""
    scores, rows = found
    by_group = np.argsort(np.where(rows < 0, np.iinfo(np.int64).min, groups), axis=1, kind="stable")
    sorted_groups = np.take_along_axis(groups, by_group, 1)
    follows_row = np.take_along_axis(rows, by_group, 1)[:, :-1] >= 0
    is_repeat = np.zeros(rows.shape, bool)
    np.put_along_axis(is_repeat, by_group[:, 1:], follows_row & (sorted_groups[:, 1:] == sorted_groups[:, :-1]), 1)
    padding = np.full((len(rows), k), -np.inf, np.float32), np.full((len(rows), k), -1)
    return merge([(scores, np.where(is_repeat, -1, rows)), padding], k)


def scan(
    queries: np.ndarray,
    vectors: np.ndarray,
    allowed: np.ndarray,
    k: int,
    groups: np.ndarray | None = None,
    group_count: int = 0,
) -> tuple[Nearest, Nearest]:
    """Compare the queries with every vector that the mask allows, in bounded memory.

    Returns:
        Each query's `k` nearest rows, and the nearest row of each of its `group_count` nearest `groups`.
    """
    nearest_rows, best_rows = no_neighbours(len(queries)), no_neighbours(len(queries))
    allowed_rows = np.flatnonzero(allowed)
    if groups is not None and group_count:
        allowed_rows = allowed_rows[np.argsort(groups[allowed_rows], kind="stable")]
    for rows, scores in _blocks(queries, vectors, allowed_rows):
        values, columns = top(scores, k)
        nearest_rows = merge([nearest_rows, (values, rows[columns])], k)
        if groups is not None and group_count:
            values, columns = _best_of_runs(scores, groups[rows], group_count)
            candidates = merge([best_rows, (values, rows[columns])], 2 * group_count)
            best_rows = best_of_each_group(candidates, groups[candidates[1]], min(group_count, candidates[1].shape[1]))
    return nearest_rows, best_rows


def _blocks(queries: np.ndarray, vectors: np.ndarray, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield some of the rows at a time, with their scores for every query."""
    if len(queries) < 10 and len(vectors) < 3 * len(rows):  # Picking the vectors out would cost more than the product.
        yield rows, inner_products(queries, vectors).take(rows, 1)
        return
    step = max(1, _VALUES_IN_A_SCAN // max(len(queries), vectors.shape[1]))
    for start in range(0, len(rows), step):
        yield rows[start : start + step], inner_products(queries, vectors[rows[start : start + step]])


def inner_products(queries: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return `queries @ vectors.T`.

    NumPy's product is the quickest, but its threads then spin for a tenth of a second, which halves the speed of
    whatever FAISS or torch does next. So it gets only the large ones.
    """
    if queries.size * len(vectors) >= _LARGE_PRODUCT:
        return queries @ vectors.T
    return (torch.from_numpy(queries) @ torch.from_numpy(vectors).T).numpy()


def top(scores: np.ndarray, k: int) -> Nearest:
    """Return the k highest scores of each row, highest first, and their columns.

    A long row is first folded, and only the folds with the highest maxima are looked into. That is several times as
    quick as `torch.topk`.
    """
    count, width = scores.shape
    if k >= width or not k:
        columns = np.broadcast_to(np.arange(min(k, width)), (count, min(k, width)))
    elif width < 4 * _FOLDS * k:
        columns = np.argpartition(scores, width - k, axis=1)[:, width - k :]
    else:
        folded = width // _FOLDS
        _, best = top(scores[:, : _FOLDS * folded].reshape(count, _FOLDS, folded).max(1), k)
        unfolded = (best[:, :, None] + folded * np.arange(_FOLDS)).reshape(count, k * _FOLDS)
        rest = np.broadcast_to(np.arange(_FOLDS * folded, width), (count, width % _FOLDS))
        candidates = np.concatenate([unfolded, rest], 1)
        values, chosen = top(np.take_along_axis(scores, candidates, 1), k)
        return values, np.take_along_axis(candidates, chosen, 1)
    return merge([(np.take_along_axis(scores, columns, 1), columns)], k)


def _best_of_runs(scores: np.ndarray, groups: np.ndarray, k: int) -> Nearest:
    """Return each row's best score in each of its k best groups, and its column. The columns are sorted by group."""
    starts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
    sizes = np.diff(starts, append=len(groups))
    values, runs = top(np.maximum.reduceat(scores, starts, axis=1), k)
    columns = starts[runs]
    # Runs of similar sizes are looked into together, through windows of the next power of two.
    widths = 2 ** np.ceil(np.log2(sizes)).astype(int)
    for width in np.unique(widths[runs]).tolist():
        queries, ranks = np.nonzero(widths[runs] == width)
        for part in np.array_split(np.arange(len(queries)), 1 + len(queries) * width // 2**20):
            query, run = queries[part], runs[queries[part], ranks[part]]
            window = starts[run, None] + np.minimum(np.arange(width), sizes[run, None] - 1)
            columns[query, ranks[part]] += scores[query[:, None], window].argmax(1)
    return values, columns
