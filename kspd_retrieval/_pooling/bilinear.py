"""Bilinear pooling (Lin, RoyChowdhury and Maji 2015) and its improved form (Lin and Maji 2017)."""

from torch import Tensor

from .._linalg import gram, matrix_power
from .base import Pool
from .triangle import Triangle, triangle_size
from .vectors import signed_sqrt


class BilinearPool(Pool):
    """Averages the outer products of the local descriptors x, as bilinear CNNs do.

        M = mean over positions of x xᵀ

    The output is the upper triangle of M, which has d(d+1)/2 values, after a signed square root
    and at unit length. Dropping the lower triangle does not change the similarity of two outputs.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        improved: Whether to replace M by its matrix square root first.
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
        if self.improved:
            moment = matrix_power(moment, 0.5)
        return self.triangle.isometric(self.triangle(moment))

    def normalize(self, pooled: Tensor) -> Tensor:
        # An entry off the diagonal needs the weight √2 after the square root, and so 2 before it.
        # `aggregate` has applied √2 once, and this applies it again.
        return signed_sqrt(self.triangle.isometric(pooled))
