"""Low-rank bilinear pooling (Kong and Fowlkes 2017)."""

import torch
from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .vectors import local_descriptors, signed_sqrt


class LowRankBilinearPool(Pool):
    """Measures the mean square of the local descriptors x along learned directions u_i.

        z_i = mean over positions of (u_iᵀ x)²

    Each z_i equals `u_iᵀ M u_i` for the matrix M of the pool `bilinear`, without building M.
    The output is the square root of z, at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels.
        dim: The number of directions, and so the size of the output.
    """

    pool_type = "lowrank_bilinear"

    def __init__(self, in_channels: int, *, reduce_to: int = 0, dim: int = 2048) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("dim", dim)
        self.set_size(dim, weights=dim * self.channels)
        self.directions = nn.Parameter(torch.randn(self.channels, dim) / self.channels**0.5)

    def aggregate(self, x: Tensor) -> Tensor:
        return (local_descriptors(x) @ self.directions.to(x.dtype)).square().mean(1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
