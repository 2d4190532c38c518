"""Exact neighbours, retrieval metrics and re-ranking. Only this package and `_index` import FAISS."""

from .evaluation import Evaluation, measure
from .explanation import Explanation, explain
from .metrics import count_positives, retrieval_metrics
from .neighbours import nearest
from .rerank import require_reranker

__all__ = [
    "Evaluation",
    "Explanation",
    "count_positives",
    "explain",
    "measure",
    "nearest",
    "require_reranker",
    "retrieval_metrics",
]
