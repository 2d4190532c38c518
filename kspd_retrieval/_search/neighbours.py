"""Exact neighbours among unit vectors."""

from collections.abc import Iterable

import faiss
import numpy as np

Found = tuple[np.ndarray, np.ndarray]
"""Scores and rows, (queries, k), the best first. A missing neighbour has the row -1."""


def nearest(queries: np.ndarray, vectors: np.ndarray, k: int) -> Found:
    """The rows are positions in `vectors`."""
    return faiss.knn(queries, vectors, min(k, len(vectors)), faiss.METRIC_INNER_PRODUCT)


def merge(parts: Iterable[Found], k: int) -> Found:
    scores, rows = (np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True))
    order = np.argsort(-np.where(rows < 0, -np.inf, scores), axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)


def scan(queries: np.ndarray, chunks: Iterable[tuple[np.ndarray, np.ndarray]], k: int) -> Found:
    """The nearest among chunks of (rows, vectors), in bounded memory."""
    best: Found = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
    for rows, vectors in chunks:
        scores, positions = nearest(queries, vectors, k)
        best = merge([best, (scores, rows[positions])], k)
    return best
