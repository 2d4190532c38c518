"""Matching local descriptors, and keeping those that agree on one motion."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._errors import KSPDError
from .sets import as_sets, cosines

_TRIALS = 100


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


def match_keypoints(a: Tensor, b: Tensor, max_distance: float = 0.5, tolerance: float = 1.0) -> Keypoints:
    """Mutual nearest descriptors of two maps (C, H, W) that agree on one shift, scale and rotation.

    Args:
        max_distance: The largest cosine distance of a match.
        tolerance: How far a match may lie from where the motion puts it, in positions of b.
    """
    from skimage.measure import ransac
    from skimage.transform import SimilarityTransform

    if a.ndim != 3 or b.ndim != 3:
        raise KSPDError(f"match_keypoints takes two single maps (C, H, W), not {tuple(a.shape)} and {tuple(b.shape)}.")
    similarity = cosines(*as_sets(a.detach(), b.detach()))
    best, nearest = similarity.max(1)
    mutual = similarity.argmax(0)[nearest] == torch.arange(len(nearest), device=a.device)
    (kept,) = (mutual & (best >= 1 - max_distance)).nonzero(as_tuple=True)
    first, second = _centres(kept, a.shape[2]), _centres(nearest[kept], b.shape[2])

    inliers = None
    if len(kept) > 2:  # Any two pairs fit some motion.
        with warnings.catch_warnings(action="ignore"):  # Finding no motion is an answer, not a fault.
            _, inliers = ransac(
                (first, second),
                SimilarityTransform,
                2,
                tolerance,
                max_trials=_TRIALS,
                stop_probability=0.999,
                rng=0,
            )
    if inliers is None or inliers.sum() <= 2:
        inliers = np.zeros(len(kept), bool)
    return Keypoints(first[inliers] / (a.shape[2], a.shape[1]), second[inliers] / (b.shape[2], b.shape[1]))
