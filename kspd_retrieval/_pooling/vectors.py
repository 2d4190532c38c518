"""Operations on descriptors whose values and gradients stay finite at zero."""

import torch
from torch import Tensor


def local_descriptors(x: Tensor) -> Tensor:
    """(B, C, H, W) to (B, H·W, C)."""
    return x.flatten(2).mT


def inverse_sqrt(energy: Tensor) -> Tensor:
    """`1 / sqrt(energy)`, and 0 for none: a zero vector has no direction, and gets no gradient."""
    return energy.clamp_min(1e-20).rsqrt() * (energy > 1e-20)


def unit(x: Tensor) -> Tensor:
    """Scale the last axis to unit length."""
    return x * inverse_sqrt(x.square().sum(-1, keepdim=True))


def signed_sqrt(x: Tensor) -> Tensor:
    """`sign(x) sqrt|x|` at unit length. It turns linear near 0, where the root's slope is infinite."""
    x = unit(x)
    return unit(x * (x.abs() + 1e-8).rsqrt())


def random_signs(*shape: int) -> Tensor:
    return torch.randint(2, shape) * 2.0 - 1
