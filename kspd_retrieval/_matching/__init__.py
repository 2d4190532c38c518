"""Similarities between two feature maps, each taken as a set of local descriptors."""

from .kernels import match_kernel, mmd
from .keypoints import Keypoints, match_keypoints
from .transport import emd

__all__ = ["Keypoints", "emd", "match_kernel", "match_keypoints", "mmd"]
