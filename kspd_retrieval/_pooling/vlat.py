"""Vectors of locally aggregated tensors (Picard and Gosselin 2011)."""

import torch
from torch import Tensor

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .triangle import Triangle, triangle_size
from .vectors import local_descriptors, signed_sqrt, unit


class VLATPool(Pool):
    """Computes the first and second moments of the local descriptors x around M codewords μ_m.

    With x at unit length, and its residual `r = x - μ_m`:

        h(x) = softmax over m of γ cos(x, μ_m)
        z_m = mean over positions of h_m(x) [r, r ⊗ r - T_m]

    `T_m` is the mean of `r ⊗ r` over the training descriptors that are assigned to codeword m.
    The output joins all z_m, after a signed square root and at unit length. Only the upper triangle
    of each matrix is kept, so it has `M · (d + d(d+1)/2)` values.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        codewords: M, the number of codewords.
        gamma: γ, the sharpness of the assignment. A larger value favours the nearest codeword.
        hard: Whether h(x) is one-hot, at the nearest codeword. The backward pass
            still uses the softmax.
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
        """Return the sums of h, h·r and h·(r ⊗ r) over the local descriptors (B, n, d).

        Their shapes are (B, M, 1), (B, M, d) and (B, M, d(d+1)/2).
        """
        descriptors = unit(descriptors)
        h = self.codebook(descriptors).mT[..., None]
        residuals = descriptors[:, None] - self.codebook.centres[:, None]
        weighted = h * residuals
        counts = h.sum(2)
        first = weighted.sum(2)
        second = self.triangle.isometric(self.triangle(weighted.mT @ residuals))
        return counts, first, second

    def fit(self, descriptors: Tensor) -> None:
        self.codebook.fit(descriptors)
        counts, _, second = self._sums(descriptors[None])
        self.cell_tensors.copy_(second[0] / counts[0].clamp_min(1e-6))

    def aggregate(self, x: Tensor) -> Tensor:
        counts, first, second = self._sums(local_descriptors(x))
        centred_second = second - counts * self.cell_tensors
        positions = x.shape[2] * x.shape[3]
        return torch.cat([first, centred_second], 2).flatten(1) / positions

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
