"""Similarities between two sets of local descriptors: the cells of feature maps, or the keypoints of pictures."""

from .cells import match_keypoints
from .geometry import Alignment, align
from .kernels import match_kernel, mmd
from .keypoints import QUERY_SIDES, Keypoints, packed_keypoints
from .transport import emd

__all__ = [
    "QUERY_SIDES",
    "Alignment",
    "Keypoints",
    "align",
    "emd",
    "match_kernel",
    "match_keypoints",
    "mmd",
    "packed_keypoints",
]
