"""Where in an image the object is, as a weight for each position: (B, 1, H, W)."""

import torch
from torch import Tensor, nn

from .names import Tensors


def _relative_to(weights: Tensor, level: Tensor) -> Tensor:
    return weights / level.clamp_min(torch.finfo(weights.dtype).tiny ** 0.5)


def strength(feature_map: Tensor) -> Tensor:
    """How strongly the map fires at each position, with a mean of 1."""
    lengths = torch.linalg.vector_norm(feature_map, dim=1, keepdim=True)
    return _relative_to(lengths, lengths.mean((2, 3), keepdim=True))


def saliency(found: Tensors) -> Tensor:
    """The token's attention at a mean square of 1, or where the backbone gives none, the last map's strength."""
    if "attention" not in found:
        return strength(found["last_map"])
    attention = found["attention"].to(torch.promote_types(found["attention"].dtype, torch.float32))
    return _relative_to(attention, attention.square().mean((2, 3), keepdim=True).sqrt())


def on_grid_of(feature_map: Tensor, weights: Tensor) -> Tensor:
    return nn.functional.interpolate(weights, feature_map.shape[2:], mode="bilinear").to(feature_map.dtype)
