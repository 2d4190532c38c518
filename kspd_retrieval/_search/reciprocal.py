"""k-reciprocal re-ranking (Zhong, Zheng, Cao and Li, CVPR 2017), among a query's own candidates.

Two images are alike if they have the same reciprocal neighbours: those that have them as a neighbour in return. The
paper finds neighbours in the whole gallery. Here the candidates stand in for it, so a query needs no further search.
"""

import numpy as np
import torch
from torch import Tensor

CANDIDATES = 100
# The paper's k1 and k2. Its weight on the overlap is 0.7, which here costs recall@1.
_NEIGHBOURS, _AVERAGED = 20, 6
_WEIGHT = 0.3
_MOSTLY = 2 / 3


def _reciprocal(ranks: Tensor, k: int) -> Tensor:
    return ((ranks <= k) & (ranks.mT <= k)).float()


def by_reciprocal_neighbours(query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Each candidate's cosine with the query, mixed with the Jaccard overlap of their neighbourhoods.

    The shapes are (..., dim) and (..., k, dim), for one query or a block of them.
    """
    vectors = torch.from_numpy(np.concatenate([query[..., None, :], candidates], axis=-2)).float()
    cosines = vectors @ vectors.mT
    # Each image is its own first neighbour, also beside an exact copy.
    ranks = (cosines + torch.eye(cosines.shape[-1])).argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    near, nearer = _reciprocal(ranks, _NEIGHBOURS), _reciprocal(ranks, _NEIGHBOURS // 2)

    # A neighbour brings its own nearer neighbours along, if most of them are in the set already.
    agreeing = near * (near @ nearer.mT > _MOSTLY * nearer.sum(-1)[..., None, :])
    weights = (near + agreeing @ nearer > 0) * (cosines - 1).exp()
    weights = weights / weights.sum(-1, keepdim=True)
    nearest = (ranks < _AVERAGED).float()
    weights = nearest @ weights / nearest.sum(-1, keepdim=True)

    shared = torch.minimum(weights[..., :1, :], weights[..., 1:, :]).sum(-1)
    return torch.lerp(cosines[..., 0, 1:], shared / (2 - shared), _WEIGHT).numpy()
