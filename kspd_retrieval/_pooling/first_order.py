"""The baselines, which keep one value for each channel."""

import torch
from torch import Tensor, nn

from .._errors import require_between
from .base import Pool
from .bounded import bounded


class AveragePool(Pool):
    """The mean over positions."""

    pool_type = "avg"

    def __init__(self, in_channels: int) -> None:
        super().__init__(in_channels)
        self.set_size(in_channels)

    def aggregate(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class MaxPool(AveragePool):
    """The maximum over positions."""

    pool_type = "max"

    def aggregate(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


class GeMPool(AveragePool):
    """`mean(max(x, 0)^p)^(1/p)`, with p learned within [1, 10] (Radenović, Tolias and Chum 2018)."""

    pool_type = "gem"

    def __init__(self, in_channels: int, *, p: float = 3.0) -> None:
        super().__init__(in_channels)
        require_between("p", p, 1, 10)
        self.raw_p = nn.Parameter(torch.tensor(float(p)))

    def aggregate(self, x: Tensor) -> Tensor:
        p = bounded(self.raw_p, 1.0, 10.0)
        x = x.clamp_min(1e-6)
        # Relative to the peak, the mean of the powers can neither overflow nor vanish.
        peak = x.detach().amax((2, 3), keepdim=True)
        return ((x / peak).log() * p).exp().mean((2, 3)) ** (1 / p) * peak.flatten(1)


class TokenPool(AveragePool):
    """The backbone's own embedding: its class token, or its attention pool's output.

    A model hands it that embedding as a map of one position, which the mean leaves as it is.
    """

    pool_type = "cls"
