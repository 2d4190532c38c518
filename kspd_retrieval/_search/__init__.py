"""Neighbours, retrieval metrics, re-ranking and the stored index. FAISS is imported nowhere else."""

from .evaluation import Evaluation, measure
from .explanation import Explanation, explain
from .index import Index
from .metrics import count_positives, retrieval_metrics
from .neighbours import nearest
from .querying import Box, cropped
from .rerank import require_reranker
from .results import Match, Result

__all__ = [
    "Box",
    "Evaluation",
    "Explanation",
    "Index",
    "Match",
    "Result",
    "count_positives",
    "cropped",
    "explain",
    "measure",
    "nearest",
    "require_reranker",
    "retrieval_metrics",
]
