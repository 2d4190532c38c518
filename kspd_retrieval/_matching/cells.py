"""Matches the cells of two feature maps, and keeps those that agree on one motion."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._errors import KSPDError
from .sets import as_sets, cosines

_TRIALS = 256


@dataclass(frozen=True)
class CellMatches:
    """The matches that survive RANSAC. `len` is their count, which is the similarity.

    `first[i]` in the first map matches `second[i]` in the second. Both are (x, y), from 0 to 1.
    """

    first: np.ndarray
    second: np.ndarray

    def __len__(self) -> int:
        return len(self.first)


def _centres(indices: Tensor, width: int) -> np.ndarray:
    return torch.stack([indices % width, indices // width], 1).cpu().numpy() + 0.5


def _ransac(z: np.ndarray, w: np.ndarray, tolerance: float) -> np.ndarray:
    """Mark the most pairs that fit one motion `w = s·z + t` of the complex plane.

    Any two pairs fit some motion, so it takes three. All trials run as one array, because
    scikit-image's loop would take most of a re-ranker's time.
    """
    if len(z) > 2:
        rng = np.random.default_rng(0)
        i = rng.integers(len(z), size=(_TRIALS, 1))
        j = (i + rng.integers(1, len(z), size=(_TRIALS, 1))) % len(z)
        scale_and_rotation = (w[j] - w[i]) / (z[j] - z[i])
        expected = w[i] + scale_and_rotation * (z - z[i])
        fits = abs(expected - w) < tolerance
        best = fits[fits.sum(1).argmax()]
        if best.sum() > 2:
            return best
    return np.zeros(len(z), bool)


def match_keypoints(a: Tensor, b: Tensor, max_distance: float = 0.5, tolerance: float = 1.0) -> CellMatches:
    """Match the local descriptors of two feature maps, and keep the pairs that agree.

    Two descriptors match if each is the other's nearest. RANSAC then keeps the largest set of
    matches that one shift, scale and rotation explains.

    Args:
        a: One feature map, (C, H, W).
        b: Another, with the same C.
        max_distance: The largest cosine distance of a match.
        tolerance: How far a match may lie from its expected place, in positions of `b`.

    Returns:
        An object whose `len` is the number of matches. Its arrays `first` and `second` have each
        match's position in `a` and in `b`, as (x, y) from 0 to 1.

    Raises:
        KSPDError: If a map has a batch axis, or the channels differ.

    Example:
        >>> a = torch.randn(64, 7, 7)
        >>> len(kr.match_keypoints(a, a[:, 2:, 2:]))
        25
    """
    if a.ndim != 3 or b.ndim != 3:
        raise KSPDError(f"match_keypoints takes two single maps (C, H, W), not {tuple(a.shape)} and {tuple(b.shape)}.")
    similarity = cosines(*as_sets(a.detach(), b.detach()))
    best, nearest = similarity.max(1)
    mutual = similarity.argmax(0)[nearest] == torch.arange(len(nearest), device=a.device)
    (kept,) = (mutual & (best >= 1 - max_distance)).nonzero(as_tuple=True)
    first = _centres(kept, a.shape[2])
    second = _centres(nearest[kept], b.shape[2])

    as_complex = (1, 1j)
    inliers = _ransac(first @ as_complex, second @ as_complex, tolerance)
    size_of_a = (a.shape[2], a.shape[1])
    size_of_b = (b.shape[2], b.shape[1])
    return CellMatches(first[inliers] / size_of_a, second[inliers] / size_of_b)
