"""Vectors of locally aggregated tensors (Picard and Gosselin 2011)."""

import torch
from torch import Tensor

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .triangle import Triangle, triangle_size
from .vectors import local_descriptors, signed_sqrt, unit


class VLATPool(Pool):
    """The mean of `h_m(x) [r, r ⊗ r - T_m]` for each codeword m, with `r = x - μ_m` and x at unit length.

    `T_m` is the mean of `r ⊗ r` in that cell over the training images. See `Codebook` for h.
    """

    pool_type = "vlat"
    cell_tensors: Tensor

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 192,
        codewords: int = 4,
        gamma: float = 10.0,
        hard: bool = True,
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("codewords", codewords)
        self.set_size(codewords * (self.channels + triangle_size(self.channels)))
        self.codebook = Codebook(self.channels, codewords, gamma, hard)
        self.triangle = Triangle(self.channels)
        self.register_buffer("cell_tensors", torch.zeros(codewords, triangle_size(self.channels)))

    def _sums(self, descriptors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, n, d) to the sums of h, h·r and h·(r ⊗ r), each (B, M, ...)."""
        descriptors = unit(descriptors)
        h = self.codebook(descriptors).mT[..., None]
        residuals = descriptors[:, None] - self.codebook.centres[:, None]
        weighted = h * residuals
        return h.sum(2), weighted.sum(2), self.triangle.isometric(self.triangle(weighted.mT @ residuals))

    def fit(self, descriptors: Tensor) -> None:
        self.codebook.fit(descriptors)
        counts, _, tensors = self._sums(descriptors[None])
        self.cell_tensors.copy_(tensors[0] / counts[0].clamp_min(1e-6))

    def aggregate(self, x: Tensor) -> Tensor:
        counts, first, second = self._sums(local_descriptors(x))
        return torch.cat([first, second - counts * self.cell_tensors], 2).flatten(1) / (x.shape[2] * x.shape[3])

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
