"""k-reciprocal re-ranking (Zhong, Zheng, Cao and Li, CVPR 2017), among a query's own candidates.

Two images are reciprocal neighbours if each is among the other's k nearest. A candidate scores
higher if it shares many reciprocal neighbours with the query. The paper finds the neighbours in
the whole gallery. Here the candidates stand in for it, so a query needs no further search.
"""

import numpy as np
import torch
from torch import Tensor

CANDIDATES = 100
_NEIGHBOURS = 20  # The paper's k1.
_AVERAGED = 6  # The paper's k2.
_JACCARD_WEIGHT = 0.3  # The paper's weight is 0.7, which lowers recall@1 here.
_MIN_OVERLAP = 2 / 3


def _reciprocal(ranks: Tensor, k: int) -> Tensor:
    """Return a matrix with 1 where two images are k-reciprocal neighbours, and 0 elsewhere."""
    return ((ranks <= k) & (ranks.mT <= k)).float()


def by_reciprocal_neighbours(query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Score each candidate by its cosine, mixed with the Jaccard overlap of the neighbourhoods.

    `query` has the shape (..., dim), `candidates` (..., k, dim), and the result (..., k).
    """
    # Row 0 is the query's, and the candidates follow.
    vectors = torch.from_numpy(np.concatenate([query[..., None, :], candidates], axis=-2)).float()
    cosines = vectors @ vectors.mT
    # Adding the identity makes each image its own first neighbour, even beside an exact copy.
    order = (cosines + torch.eye(cosines.shape[-1])).argsort(dim=-1, descending=True, stable=True)
    ranks = order.argsort(dim=-1)
    near = _reciprocal(ranks, _NEIGHBOURS)
    nearer = _reciprocal(ranks, _NEIGHBOURS // 2)

    # A neighbour brings its own nearer neighbours along, if most of them are in the set already.
    overlaps = near @ nearer.mT
    agreeing = near * (overlaps > _MIN_OVERLAP * nearer.sum(-1)[..., None, :])
    in_neighbourhood = near + agreeing @ nearer > 0
    weights = in_neighbourhood * (cosines - 1).exp()
    weights = weights / weights.sum(-1, keepdim=True)
    # The paper's local query expansion: average each image's weights over its nearest images.
    nearest = (ranks < _AVERAGED).float()
    weights = nearest @ weights / nearest.sum(-1, keepdim=True)

    intersection = torch.minimum(weights[..., :1, :], weights[..., 1:, :]).sum(-1)
    union = 2 - intersection  # Each image's weights sum to 1.
    return torch.lerp(cosines[..., 0, 1:], intersection / union, _JACCARD_WEIGHT).numpy()
