"""Spatial tensor aggregation (Picard 2016)."""

from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .triangle import Triangle, triangle_size
from .vectors import local_descriptors, signed_sqrt, unit


class STAPool(Pool):
    """Pools the products of neighbouring local descriptors, by codeword.

    Two images are then similar where both a local descriptor and its neighbours match. With the
    local descriptors x and u, and the M codewords μ_m, all at unit length:

        h(x) = softmax over m of γ⟨x, μ_m⟩
        Z = mean over x of the sum over its neighbours u of h(x) ⊗ x ⊗ h(u) ⊗ u

    Z is a symmetric matrix with M·d rows. The output is its upper triangle, after a signed square
    root and at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        codewords: M, the number of codewords.
        radius: The neighbours of x are the positions at most this many rows and columns away,
            including x itself.
        gamma: γ, the sharpness of the assignment. A larger value favours the nearest codeword.
        hard: Whether h(x) is one-hot, at the nearest codeword. The backward pass
            still uses the softmax.
    """

    pool_type = "sta"

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 192,
        codewords: int = 2,
        radius: int = 1,
        gamma: float = 10.0,
        hard: bool = True,
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("codewords", codewords)
        require_count("radius", radius)
        self.set_size(triangle_size(codewords * self.channels))
        self.radius = radius
        self.codebook = Codebook(self.channels, codewords, gamma, hard)
        self.triangle = Triangle(codewords * self.channels)

    def fit(self, descriptors: Tensor) -> None:
        self.codebook.fit(descriptors)

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = unit(local_descriptors(x))
        h = self.codebook(descriptors)
        coded = (h[..., None] * descriptors[..., None, :]).flatten(2)  # h ⊗ x, as (B, n, M·d)
        grid = coded.mT.unflatten(2, x.shape[2:])
        neighbour_sums = nn.functional.avg_pool2d(
            grid, 2 * self.radius + 1, stride=1, padding=self.radius, divisor_override=1
        )
        products = neighbour_sums.flatten(2) @ coded
        return self.triangle.isometric(self.triangle(products)) / coded.shape[1]

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
