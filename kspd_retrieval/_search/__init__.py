"""Exact nearest neighbours, retrieval metrics, re-ranking, and the audit's statistics.

Only this package and `_index` import FAISS.
"""

from .evaluation import Evaluation, measure
from .explanation import Explanation, explain
from .metrics import can_rank, count_positives, retrieval_metrics
from .neighbours import inner_products, nearest
from .rerank import require_reranker
from .significance import Difference, paired_difference

__all__ = [
    "Difference",
    "Evaluation",
    "Explanation",
    "can_rank",
    "count_positives",
    "explain",
    "inner_products",
    "measure",
    "nearest",
    "paired_difference",
    "require_reranker",
    "retrieval_metrics",
]
