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


def cues_of(feature_map: Tensor) -> Tensor:
    """Return what a `LearnedFocus` judges each position by, as (B, C + 2, H, W).

    The cues are the position's descriptor at unit length, the logarithm of a central Gaussian window whose deviation is
    a quarter of each side, and the logarithm of the descriptor's `strength`.
    """
    x = feature_map.to(torch.promote_types(feature_map.dtype, torch.float32))
    down, across = ((torch.arange(side, device=x.device, dtype=x.dtype) + 0.5) / side - 0.5 for side in x.shape[2:])
    window = -8 * (down[:, None].square() + across.square())
    strengths = (strength(x) + 1e-3).log()
    return torch.cat([nn.functional.normalize(x, dim=1), window.expand_as(strengths), strengths], 1)


def weights_from(logits: Tensor) -> Tensor:
    """Return `exp(logits)`, scaled to a mean square of 1 in each image."""
    weights = (logits - logits.amax((2, 3), keepdim=True).detach()).exp()
    return weights * weights.square().mean((2, 3), keepdim=True).rsqrt()


class LearnedFocus(nn.Module):
    """Weights the positions of a map (B, channels, H, W) by the exponential of a linear function of its cues.

    A fit with labels sets `coefficients`. Until then it mildly prefers the centre, and strong descriptors.
    """

    coefficients: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("coefficients", torch.cat([torch.zeros(channels), torch.tensor([0.3, 0.5])]))

    def forward(self, feature_map: Tensor) -> Tensor:
        cues = cues_of(feature_map)  # A fit may keep its maps on the CPU.
        return weights_from((cues * self.coefficients.to(cues)[:, None, None]).sum(1, keepdim=True))
