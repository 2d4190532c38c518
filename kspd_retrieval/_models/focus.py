"""Estimates where the object is in an image, as a weight for each position of a feature map.

Every function here returns weights of the shape (B, 1, H, W).
"""

import torch
from torch import Tensor, nn

from .names import Tensors


def _relative_to(weights: Tensor, level: Tensor) -> Tensor:
    """Return `weights / level`, which stays finite where the level is zero."""
    return weights / level.clamp_min(torch.finfo(weights.dtype).tiny ** 0.5)


def strength(feature_map: Tensor) -> Tensor:
    """Return the length of each local descriptor, scaled to a mean of 1 in each image."""
    lengths = torch.linalg.vector_norm(feature_map, dim=1, keepdim=True)
    return _relative_to(lengths, lengths.mean((2, 3), keepdim=True))


def saliency(found: Tensors) -> Tensor:
    """Return the token's attention, scaled to a mean square of 1 in each image.

    If the backbone's outputs `found` contain no attention, return the last map's `strength`.
    """
    if "attention" not in found:
        return strength(found["last_map"])
    attention = found["attention"]
    attention = attention.to(torch.promote_types(attention.dtype, torch.float32))
    return _relative_to(attention, attention.square().mean((2, 3), keepdim=True).sqrt())


def on_grid_of(feature_map: Tensor, weights: Tensor) -> Tensor:
    """Resize `weights` to the height and width of `feature_map`, and convert them to its dtype."""
    resized = nn.functional.interpolate(weights, feature_map.shape[2:], mode="bilinear")
    return resized.to(feature_map.dtype)
