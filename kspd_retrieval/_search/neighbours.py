"""Finds exact nearest neighbours among unit vectors, by their inner products."""

from collections.abc import Iterable

import numpy as np
import torch

from .._linalg import product
from .faiss_library import faiss

# With these sizes, a block of scores takes at most 1 GB of a GPU's memory.
_QUERIES_AT_ONCE = 2**11
_VECTORS_AT_ONCE = 2**17
_SCORES_IN_A_SCAN = 2**23
_VALUES_IN_A_SCAN = 2**24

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
    step = max(1, _VALUES_IN_A_SCAN // vectors.shape[1])
    for start in range(0, len(vectors), step):
        block, is_allowed = vectors[start : start + step], allowed[start : start + step]
        rows = start + np.flatnonzero(is_allowed)
        if not len(rows):
            continue
        if groups is not None and group_count:
            rows = rows[np.argsort(groups[rows], kind="stable")]
        # Picking the vectors out costs about as much as comparing them with ten queries.
        picks_vectors = len(rows) * (len(queries) + 10) < len(block) * len(queries) or len(queries) > 100
        if picks_vectors:
            block = vectors[rows]

        near, best = [], []
        for batch in np.array_split(queries, 1 + len(queries) * len(block) // _SCORES_IN_A_SCAN):
            scores = batch @ block.T
            if not picks_vectors:
                scores = scores.take(rows - start, 1)
            top = torch.from_numpy(scores).topk(min(k, len(rows)))
            near.append((top.values.numpy(), rows[top.indices.numpy()]))
            if groups is not None and group_count:
                best.append(_best_in_runs(scores, rows, groups[rows], group_count))
        nearest_rows = merge([nearest_rows, _stacked(near)], k)
        if groups is not None and group_count:
            candidates = merge([best_rows, _stacked(best)], 2 * group_count)
            best_rows = best_of_each_group(candidates, groups[candidates[1]], min(group_count, candidates[1].shape[1]))
    return nearest_rows, best_rows


def _stacked(batches: list[Nearest]) -> Nearest:
    scores, rows = map(np.concatenate, zip(*batches, strict=True))
    return scores, rows


def _best_in_runs(scores: np.ndarray, rows: np.ndarray, groups: np.ndarray, k: int) -> Nearest:
    """Return each query's best row in each of its k best groups. The columns of `scores` are sorted by `groups`."""
    starts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1))
    ends = np.append(starts[1:], len(groups))
    top = torch.from_numpy(np.maximum.reduceat(scores, starts, axis=1)).topk(min(k, len(starts)))
    runs = top.indices.numpy()
    columns = starts[runs]
    for run in np.unique(runs[ends[runs] - starts[runs] > 1]).tolist():
        queries, ranks = np.nonzero(runs == run)
        columns[queries, ranks] += scores[queries, starts[run] : ends[run]].argmax(1)
    return top.values.numpy(), rows[columns]
