"""Re-ranks a query's first matches, its candidates, by a better score than the cosine alone.

Some re-rankers need only the embeddings. The local ones compare the images' local descriptors, and
so need their feature maps. Keypoints need the pictures themselves; see `verification.py`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor, nn

from .._errors import require_choice
from .._matching import emd, match_kernel, mmd
from .._models import Tensors, on_grid_of, saliency
from .reciprocal import CANDIDATES, by_reciprocal_neighbours

_DEPTH = 20
_EXPANSION_NEIGHBOURS = 5
_PATCHES = 96
_WEIGHT_OF_PATCHES = 1.5
_WEIGHT_OF_LAST_MAPS = 0.25


def by_expansion(query: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Score the candidates by their cosines with an expanded query.

    That is the query plus its nearest candidates, each weighted by its own cosine with the query.
    `query` has the shape (..., dim), `candidates` (..., k, dim), and the result (..., k).
    """
    nearest = candidates[..., :_EXPANSION_NEIGHBOURS, :]
    weights = np.matvec(nearest, query).clip(0)
    expanded = query + np.vecmat(weights, nearest)
    return np.matvec(candidates, expanded / np.linalg.norm(expanded, axis=-1, keepdims=True))


def _best_patches(outputs: Tensors) -> Tensor:
    """Score each candidate by how well its patches and the query's match, in both directions.

    The patches are the most salient local descriptors of the finer feature map. Each is matched
    with its best one in the other image, and weighted by its saliency.
    """
    finer_map = outputs.get("earlier_map", outputs["last_map"])
    weights = on_grid_of(finer_map, saliency(outputs)).flatten(1)
    if "attention" not in outputs:
        weights = weights.square()
    weights, positions = weights.topk(min(_PATCHES, weights.shape[1]))
    weights = nn.functional.normalize(weights, p=1, dim=1)
    patches = finer_map.flatten(2).mT.take_along_dim(positions[:, :, None], 1)
    # What all the images' patches have in common cannot tell the candidates apart.
    patches = nn.functional.normalize(patches - patches.mean((0, 1)), dim=2)
    cosines = patches[1:] @ patches[0].T  # (candidates, candidate's patches, query's patches)
    from_query = (cosines.amax(1) * weights[0]).sum(1)
    from_candidates = (cosines.amax(2) * weights[1:]).sum(1)
    return from_query + from_candidates


BY_VECTORS = {"reciprocal": by_reciprocal_neighbours, "qe": by_expansion}
_BY_LAST_MAPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": match_kernel,
    "mmd": lambda query, maps: -mmd(query, maps),
    "emd": lambda query, maps: -emd(query, maps),
}
KEYPOINTS = "keypoints"
RERANKERS = (*BY_VECTORS, "patches", KEYPOINTS, *_BY_LAST_MAPS)


def require_reranker(name: str | None) -> None:
    if name is not None:
        require_choice("re-ranker", name, RERANKERS)


def is_local(name: str | None) -> bool:
    """Return whether this re-ranker needs the images' feature maps."""
    return name not in (None, KEYPOINTS, *BY_VECTORS)


def depth_of(name: str | None) -> int:
    """Return how many candidates this re-ranker takes."""
    if name is None:
        return 0
    return CANDIDATES if name == "reciprocal" else _DEPTH


def by_local_descriptors(name: str, outputs: Tensors, cosines: np.ndarray) -> np.ndarray:
    """Return the candidates' scores under the local re-ranker `name`, of shape (candidates,).

    A score is the cosine plus the re-ranker's own similarity. That similarity is standardised and
    then scaled by the spread of the candidates' cosines, so the units of neither matter.

    Args:
        outputs: The backbone's outputs. Row 0 is the query's, and the candidates' rows follow.
        cosines: The cosine between the query's embedding and each candidate's.
    """
    outputs = {key: tensor.float() for key, tensor in outputs.items()}
    if name == "patches":
        weight = _WEIGHT_OF_PATCHES
        similarities = _best_patches(outputs)
    else:
        weight = _WEIGHT_OF_LAST_MAPS
        maps = outputs["last_map"]
        similarities = _BY_LAST_MAPS[name](maps[0], maps[1:])
    values = similarities.cpu().numpy()
    return cosines + weight * cosines.std() * (values - values.mean()) / (values.std() + 1e-9)


def reordered(count: int, scored: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """Return a new order for `count` candidates, of which only those at `scored` have `scores`.

    The scored candidates are sorted among their own places, and the others stay where they are.
    """
    order = np.arange(count)
    places = list(scored)
    order[places] = order[places][np.argsort(-scores, kind="stable")]
    return order
