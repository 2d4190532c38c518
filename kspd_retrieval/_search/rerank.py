"""A second look at a query's first results.

A re-ranker's score is the cosine plus its own similarity, scaled to a share of the cosines' spread among the
candidates. So neither's units matter, and local descriptors refine the first stage without overruling it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._errors import require_choice
from .._matching import emd, match_kernel, match_keypoints, mmd

DEPTH = 20
_WEIGHT = 0.25
_EXPANSION_NEIGHBOURS = 5

_SIMILARITIES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "keypoints": lambda query, maps: torch.tensor([float(len(match_keypoints(query, m))) for m in maps]),
    "sum": match_kernel,
    "mmd": lambda query, maps: -mmd(query, maps),
    "emd": lambda query, maps: -emd(query, maps),
}
EXPANSION = "qe"
RERANKERS = (EXPANSION, *_SIMILARITIES)


def require_reranker(name: str | None) -> None:
    if name is not None:
        require_choice("re-ranker", name, RERANKERS)


def by_expansion(query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The candidates' cosines with the query plus its nearest neighbours, each weighted by its own cosine.

    The shapes are (..., dim) and (..., k, dim), for one query or a block of them.
    """
    nearest = candidates[..., :_EXPANSION_NEIGHBOURS, :]
    expanded = query + np.vecmat(np.matvec(nearest, query).clip(0), nearest)
    return np.matvec(candidates, expanded / np.linalg.norm(expanded, axis=-1, keepdims=True))


def by_local_descriptors(name: str, query: Tensor, maps: Tensor, cosines: np.ndarray) -> np.ndarray:
    """Scores for candidates with these maps (n, C, H, W) and these first-stage cosines."""
    similarities = _SIMILARITIES[name](query, maps).cpu().numpy()
    standard = (similarities - similarities.mean()) / (similarities.std() + 1e-9)
    return cosines + _WEIGHT * cosines.std() * standard


def reordered(count: int, scored: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """The order of `count` candidates, of which those at `scored` change places and the rest keep theirs."""
    order = np.arange(count)
    order[list(scored)] = order[list(scored)][np.argsort(-scores, kind="stable")]
    return order
