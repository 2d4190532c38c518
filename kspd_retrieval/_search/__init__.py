"""Exact nearest neighbours, retrieval metrics, re-ranking, and the audit's statistics.

Only this package and `_index` import FAISS.
"""

from .evaluation import Evaluation, embed_once, evaluation_of, measure
from .explanation import Explanation, explain
from .metrics import can_rank, count_positives, retrieval_metrics
from .neighbours import inner_products, nearest
from .rerank import require_reranker
from .significance import Estimate, effective_count, estimate, paired_difference

__all__ = [
    "Estimate",
    "Evaluation",
    "Explanation",
    "can_rank",
    "count_positives",
    "effective_count",
    "embed_once",
    "estimate",
    "evaluation_of",
    "explain",
    "inner_products",
    "measure",
    "nearest",
    "paired_difference",
    "require_reranker",
    "retrieval_metrics",
]
