"""A feature map as a set of unit vectors."""

import torch
from torch import Tensor

from .._errors import KSPDError
from .._pooling import unit


def as_sets(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two maps (..., C, H, W) as (..., H·W, C). Their sizes may differ, and leading axes broadcast."""
    if a.ndim < 3 or b.ndim < 3 or a.shape[-3] != b.shape[-3]:
        raise KSPDError(
            f"Give two feature maps (..., C, H, W) with the same C, not {tuple(a.shape)} and {tuple(b.shape)}."
        )
    dtype = torch.promote_types(torch.result_type(a, b), torch.float32)
    return unit(a.to(dtype).flatten(-2).mT), unit(b.to(dtype).flatten(-2).mT)


def cosines(x: Tensor, y: Tensor) -> Tensor:
    """(..., n, C) and (..., m, C) to (..., n, m). Unlike `@`, einsum copies nothing to broadcast."""
    return torch.einsum("...nc,...mc->...nm", x, y)
