"""Joint codebook and factorisation (Jacob, Picard, Histace and Klein, ICIP 2019)."""

import torch
from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .vectors import local_descriptors, unit


class JCFPool(Pool):
    """`z_i = mean of (h(x)ᵀ U_i x)(h(x)ᵀ V_i x)`: `dim` rank-one projections of `h ⊗ x ⊗ h ⊗ x`.

    Args:
        shared: If above 0, the M rows of each U_i and V_i are mixtures of this many shared projectors.
    """

    pool_type = "jcf"

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 256,
        dim: int = 2048,
        codewords: int = 8,
        shared: int = 0,
        gamma: float = 5.0,
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("dim", dim)
        require_count("codewords", codewords)
        require_count("shared", shared, 0)
        width = (shared or codewords) * self.channels
        self.set_size(dim, weights=2 * width * dim)
        self.codebook = Codebook(self.channels, codewords, gamma, hard=False)
        self.projectors = nn.Parameter(torch.randn(2, width, dim) / self.channels**0.5)
        self.mixtures = nn.Parameter(unit(torch.rand(2, codewords, shared))) if shared else None

    def fit(self, descriptors: Tensor) -> None:
        self.codebook.fit(descriptors)

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = local_descriptors(x)
        h = self.codebook(unit(descriptors))
        sides = []
        for side, projector in enumerate(self.projectors.to(x.dtype)):
            weights = h if self.mixtures is None else h @ self.mixtures[side].to(x.dtype)
            sides.append((weights[..., None] * descriptors[..., None, :]).flatten(2) @ projector)
        return (sides[0] * sides[1]).mean(1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return unit(pooled)
