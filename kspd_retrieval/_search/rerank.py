"""A second look at a query's first results: at their vectors, or at the local descriptors of their images.

A local re-ranker's score is the cosine plus its own similarity, scaled to a multiple of the cosines' spread among the
candidates. So neither's units matter.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import require_choice
from .._matching import emd, match_kernel, match_keypoints, mmd
from .._models import Tensors, on_grid_of, saliency
from .reciprocal import CANDIDATES, by_reciprocal_neighbours

_DEPTH = 20
_EXPANSION_NEIGHBOURS = 5
_PATCHES = 96
_WEIGHT_OF_PATCHES, _WEIGHT_OF_LAST_MAPS = 1.5, 0.25


def by_expansion(query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """The candidates' cosines with the query plus its nearest neighbours, each weighted by its own cosine.

    The shapes are (..., dim) and (..., k, dim), for one query or a block of them.
    """
    nearest = candidates[..., :_EXPANSION_NEIGHBOURS, :]
    expanded = query + np.vecmat(np.matvec(nearest, query).clip(0), nearest)
    return np.matvec(candidates, expanded / np.linalg.norm(expanded, axis=-1, keepdims=True))


def _best_patches(found: Tensors) -> Tensor:
    """How well each of the object's patches is matched by its best one in the other image, both ways round.

    The patches are the finer map's most salient, less their mean over all the candidates, which says nothing.
    """
    fine = found.get("earlier_map", found["last_map"])
    weights = on_grid_of(fine, saliency(found)).flatten(1)
    weights = weights if "attention" in found else weights.square()
    weights, places = weights.topk(min(_PATCHES, weights.shape[1]))
    weights = nn.functional.normalize(weights, p=1, dim=1)
    patches = fine.flatten(2).mT.take_along_dim(places[:, :, None], 1)
    patches = nn.functional.normalize(patches - patches.mean((0, 1)), dim=2)
    cosines = patches[1:] @ patches[0].T  # (candidates, theirs, the query's)
    return (cosines.amax(1) * weights[0]).sum(1) + (cosines.amax(2) * weights[1:]).sum(1)


BY_VECTORS = {"reciprocal": by_reciprocal_neighbours, "qe": by_expansion}
_BY_LAST_MAPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "keypoints": lambda query, maps: torch.tensor([float(len(match_keypoints(query, m))) for m in maps]),
    "sum": match_kernel,
    "mmd": lambda query, maps: -mmd(query, maps),
    "emd": lambda query, maps: -emd(query, maps),
}
RERANKERS = (*BY_VECTORS, "patches", *_BY_LAST_MAPS)


def require_reranker(name: str | None) -> None:
    if name is not None:
        require_choice("re-ranker", name, RERANKERS)


def is_local(name: str | None) -> bool:
    """Whether this re-ranker needs the images."""
    return name is not None and name not in BY_VECTORS


def depth_of(name: str | None) -> int:
    """How many candidates this re-ranker takes."""
    if name is None:
        return 0
    return CANDIDATES if name == "reciprocal" else _DEPTH


def by_local_descriptors(name: str, found: Tensors, cosines: np.ndarray) -> np.ndarray:
    """Scores for candidates with these first-stage cosines. `found` has the backbone's outputs, the query's first."""
    found = {part: tensor.float() for part, tensor in found.items()}
    if name == "patches":
        weight, similarities = _WEIGHT_OF_PATCHES, _best_patches(found)
    else:
        weight, similarities = _WEIGHT_OF_LAST_MAPS, _BY_LAST_MAPS[name](found["last_map"][0], found["last_map"][1:])
    values = similarities.cpu().numpy()
    return cosines + weight * cosines.std() * (values - values.mean()) / (values.std() + 1e-9)


def reordered(count: int, scored: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """The order of `count` candidates, of which those at `scored` change places and the rest keep theirs."""
    order = np.arange(count)
    order[list(scored)] = order[list(scored)][np.argsort(-scores, kind="stable")]
    return order
