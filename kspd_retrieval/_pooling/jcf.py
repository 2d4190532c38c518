"""Joint codebook and factorisation (Jacob, Picard, Histace and Klein, ICIP 2019)."""

import torch
from torch import Tensor, nn

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .vectors import local_descriptors, unit


class JCFPool(Pool):
    """Computes second-order statistics by codeword, in a factorised form that stays short.

    Each local descriptor x is assigned to M learned codewords μ_m, by its cosine with them:

        h(x) = softmax over m of γ cos(x, μ_m)
        z_i = mean over positions of (h(x)ᵀ U_i x)(h(x)ᵀ V_i x)

    U_i and V_i are learned matrices (M, d). This avoids building a whole matrix of second moments
    for every pair of codewords. The output is z at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        dim: The number of values z_i, and so the size of the output.
        codewords: M, the number of codewords.
        shared: If this is above 0, the M rows of each U_i and V_i are learned mixtures of this
            many shared rows. A number below M saves weights.
        gamma: γ, the sharpness of the assignment. A larger value favours the nearest codeword.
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
        self.mixtures = None
        if shared:
            self.mixtures = nn.Parameter(unit(torch.rand(2, codewords, shared)))

    def fit(self, descriptors: Tensor) -> None:
        self.codebook.fit(descriptors)

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = local_descriptors(x)
        h = self.codebook(unit(descriptors))
        sides = []  # The factor with U, and the factor with V.
        for side, projector in enumerate(self.projectors.to(x.dtype)):
            weights = h if self.mixtures is None else h @ self.mixtures[side].to(x.dtype)
            # h ⊗ x is large. Left without a name, it is freed before the other side's is built.
            sides.append((weights[..., None] * descriptors[..., None, :]).flatten(2) @ projector)
        return (sides[0] * sides[1]).mean(1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return unit(pooled)
