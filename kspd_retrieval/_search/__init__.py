"""Neighbours, retrieval metrics, re-ranking and the stored index. FAISS is imported nowhere else."""

from .index import Index
from .metrics import retrieval_metrics
from .neighbours import nearest
from .results import Match, Result

__all__ = ["Index", "Match", "Result", "nearest", "retrieval_metrics"]
