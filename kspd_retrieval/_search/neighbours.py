"""Finds exact nearest neighbours among unit vectors, by their inner products."""

from collections.abc import Iterable

import numpy as np
import torch

from .._linalg import product
from .faiss_library import faiss

# With these sizes, a block of scores takes at most 1 GB of a GPU's memory.
_QUERIES_AT_ONCE = 2**11
_VECTORS_AT_ONCE = 2**17

Found = tuple[np.ndarray, np.ndarray]
"""Scores and rows, both of shape (queries, k), best first. A missing neighbour has the row -1."""


def _nothing_found(query_count: int) -> Found:
    return np.empty((query_count, 0), np.float32), np.empty((query_count, 0), np.int64)


def nearest(
    queries: np.ndarray,
    vectors: np.ndarray,
    k: int,
    device: torch.device | None = None,
) -> Found:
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
) -> Found:
    """Do what `nearest` does, with torch. Unlike FAISS on a GPU, this has no limit on k."""
    best = _nothing_found(len(queries))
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


def merge(parts: Iterable[Found], k: int) -> Found:
    """Combine several results for the same queries, and keep each query's best k."""
    all_scores, all_rows = zip(*parts, strict=True)
    scores = np.concatenate(all_scores, 1)
    rows = np.concatenate(all_rows, 1)
    missing_last = np.where(rows < 0, -np.inf, scores)
    order = np.argsort(-missing_last, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


def scan(queries: np.ndarray, chunks: Iterable[tuple[np.ndarray, np.ndarray]], k: int) -> Found:
    """Search chunks of (rows, vectors) one after another, so that memory use stays bounded."""
    best = _nothing_found(len(queries))
    for rows, vectors in chunks:
        scores, positions = nearest(queries, vectors, k)
        best = merge([best, (scores, rows[positions])], k)
    return best
