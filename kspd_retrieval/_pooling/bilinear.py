"""Bilinear pooling: B-CNN (Lin, RoyChowdhury and Maji 2015) and its improved form (Lin and Maji 2017)."""

from torch import Tensor

from .._linalg import gram, matrix_power
from .base import Pool
from .triangle import Triangle, triangle_size
from .vectors import signed_sqrt


class BilinearPool(Pool):
    """The mean of `x xᵀ` as a triangle, then the signed square root at unit length.

    Args:
        improved: Take the matrix square root first.
    """

    pool_type = "bilinear"

    def __init__(self, in_channels: int, *, reduce_to: int = 512, improved: bool = False) -> None:
        super().__init__(in_channels, reduce_to)
        self.set_size(triangle_size(self.channels))
        self.improved = improved
        self.triangle = Triangle(self.channels)

    def aggregate(self, x: Tensor) -> Tensor:
        rows = x.flatten(2)
        moment = gram(rows) / rows.shape[2]
        return self.triangle.isometric(self.triangle(matrix_power(moment, 0.5) if self.improved else moment))

    def normalize(self, pooled: Tensor) -> Tensor:
        # The root takes the weight √2 to its own root, so it goes on twice: the whole matrix's result.
        return signed_sqrt(self.triangle.isometric(pooled))
