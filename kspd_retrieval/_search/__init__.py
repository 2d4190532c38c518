"""Exact nearest neighbours, retrieval metrics, re-ranking, and the audit's statistics.

Only this package and `_index` import FAISS.
"""

from .evaluation import Evaluation, embed_once, evaluation_of, measure
from .explanation import Explanation, explain
from .grouping import average_linkage
from .metrics import can_rank, count_positives, retrieval_metrics
from .neighbours import inner_products, nearest
from .rerank import KEYPOINTS, require_reranker
from .significance import Estimate, effective_count, estimate, paired_difference
from .verification import WEIGHT_OF_SUPPORT, keypoints_of_query, keypoints_to_store

__all__ = [
    "KEYPOINTS",
    "WEIGHT_OF_SUPPORT",
    "Estimate",
    "Evaluation",
    "Explanation",
    "average_linkage",
    "can_rank",
    "count_positives",
    "effective_count",
    "embed_once",
    "estimate",
    "evaluation_of",
    "explain",
    "inner_products",
    "keypoints_of_query",
    "keypoints_to_store",
    "measure",
    "nearest",
    "paired_difference",
    "require_reranker",
    "retrieval_metrics",
]
