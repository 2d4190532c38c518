"""Spatial tensor aggregation (Picard 2016)."""

from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .triangle import Triangle, triangle_size
from .vectors import local_descriptors, signed_sqrt, unit


class STAPool(Pool):
    """The mean over x of `Σ_u h(x) ⊗ x ⊗ h(u) ⊗ u`, for unit descriptors u within `radius` positions of x.

    Two images match where a descriptor and its neighbours both do. x counts among its own neighbours.
    The sum is a symmetric matrix of side M·d, kept as a triangle. See `Codebook` for h.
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
        coded = (self.codebook(descriptors)[..., None] * descriptors[..., None, :]).flatten(2)
        grid = coded.mT.unflatten(2, x.shape[2:])
        around = nn.functional.avg_pool2d(grid, 2 * self.radius + 1, 1, self.radius, divisor_override=1)
        return self.triangle.isometric(self.triangle(around.flatten(2) @ coded)) / coded.shape[1]

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
