"""Reshapes and normalises descriptors, with values and gradients that stay finite at zero."""

import torch
from torch import Tensor


def local_descriptors(x: Tensor) -> Tensor:
    """Reshape feature maps (B, C, H, W) into the vector at each position, (B, H·W, C)."""
    return x.flatten(2).mT


def inverse_sqrt(energy: Tensor) -> Tensor:
    """Return `1 / sqrt(energy)` for squared lengths `energy`, or 0 where they are zero.

    A zero vector has no direction, so scaling it by this leaves it zero, with no gradient.
    """
    return energy.clamp_min(1e-20).rsqrt() * (energy > 1e-20)


def unit(x: Tensor) -> Tensor:
    """Scale the last axis to unit length."""
    return x * inverse_sqrt(x.square().sum(-1, keepdim=True))


def signed_sqrt(x: Tensor) -> Tensor:
    """Return `sign(x) sqrt|x|`, scaled to unit length along the last axis.

    The function is made linear near 0, where the true square root has an infinite slope.
    """
    x = unit(x)
    return unit(x * (x.abs() + 1e-8).rsqrt())


def random_signs(*shape: int) -> Tensor:
    """Return a tensor of -1.0 and 1.0, drawn from torch's global generator."""
    return torch.randint(2, shape) * 2.0 - 1
