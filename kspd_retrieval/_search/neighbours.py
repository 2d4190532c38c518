"""Exact neighbours among unit vectors."""

from collections.abc import Iterable

import numpy as np
import torch

from .._linalg import product
from .faiss_library import faiss

# On a GPU, a block of scores takes 1 GB at most.
_QUERIES_AT_ONCE, _VECTORS_AT_ONCE = 2**11, 2**17

Found = tuple[np.ndarray, np.ndarray]
"""Scores and rows, (queries, k), the best first. A missing neighbour has the row -1."""


def nearest(queries: np.ndarray, vectors: np.ndarray, k: int, device: torch.device | None = None) -> Found:
    """The rows are positions in `vectors`. On a CUDA `device` torch searches, and otherwise FAISS on the CPU."""
    if device is not None and device.type == "cuda":
        return nearest_by_torch(queries, vectors, k, device)
    return faiss.knn(queries, vectors, min(k, len(vectors)), faiss.METRIC_INNER_PRODUCT)


def nearest_by_torch(queries: np.ndarray, vectors: np.ndarray, k: int, device: torch.device) -> Found:
    """`nearest`, with each part of `vectors` sent to the device once. Unlike FAISS on a GPU, it takes any k."""
    best: Found = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
    for start in range(0, len(vectors), _VECTORS_AT_ONCE):
        part = torch.tensor(vectors[start : start + _VECTORS_AT_ONCE], device=device)
        blocks = torch.tensor(queries, device=device).split(_QUERIES_AT_ONCE)
        found = [product(block[None], part.T[None])[0].topk(min(k, len(part))) for block in blocks]
        scores, positions = (torch.cat(tensors).cpu().numpy() for tensors in zip(*found, strict=True))
        best = merge([best, (scores, positions + start)], k) if start else (scores, positions)
    return best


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
