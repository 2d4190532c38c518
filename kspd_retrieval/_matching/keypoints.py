"""Matching local descriptors, and keeping those that agree on one motion."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._errors import KSPDError
from .sets import as_sets, cosines

_TRIALS = 256


@dataclass(frozen=True)
class Keypoints:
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
    """The most pairs that fit one motion `w = s·z + t` of the complex plane. Any two do, which is no evidence.

    All trials are one array: a re-ranker asks 20 times a query, and scikit-image's loop would take most of its time.
    """
    if len(z) > 2:
        rng = np.random.default_rng(0)
        i = rng.integers(len(z), size=(_TRIALS, 1))
        j = (i + rng.integers(1, len(z), size=(_TRIALS, 1))) % len(z)
        fits = abs(w[i] + (w[j] - w[i]) / (z[j] - z[i]) * (z - z[i]) - w) < tolerance
        if (best := fits[fits.sum(1).argmax()]).sum() > 2:
            return best
    return np.zeros(len(z), bool)


def match_keypoints(a: Tensor, b: Tensor, max_distance: float = 0.5, tolerance: float = 1.0) -> Keypoints:
    """Mutual nearest descriptors of two maps (C, H, W) that agree on one shift, scale and rotation.

    Args:
        max_distance: The largest cosine distance of a match.
        tolerance: How far a match may lie from where the motion puts it, in positions of b.
    """
    if a.ndim != 3 or b.ndim != 3:
        raise KSPDError(f"match_keypoints takes two single maps (C, H, W), not {tuple(a.shape)} and {tuple(b.shape)}.")
    similarity = cosines(*as_sets(a.detach(), b.detach()))
    best, nearest = similarity.max(1)
    mutual = similarity.argmax(0)[nearest] == torch.arange(len(nearest), device=a.device)
    (kept,) = (mutual & (best >= 1 - max_distance)).nonzero(as_tuple=True)
    first, second = _centres(kept, a.shape[2]), _centres(nearest[kept], b.shape[2])

    inliers = _ransac(first @ (1, 1j), second @ (1, 1j), tolerance)
    return Keypoints(first[inliers] / (a.shape[2], a.shape[1]), second[inliers] / (b.shape[2], b.shape[1]))
