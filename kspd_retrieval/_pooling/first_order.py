"""The baseline pools, which keep one value for each channel."""

import torch
from torch import Tensor, nn

from .._errors import require_between
from .base import Pool
from .bounded import bounded


class AveragePool(Pool):
    """Averages each channel of the feature map.

        z_c = mean over positions of x_c

    Args:
        in_channels: The number of channels in the feature map, and so the size of the output.
    """

    pool_type = "avg"

    def __init__(self, in_channels: int) -> None:
        super().__init__(in_channels)
        self.set_size(in_channels)

    def aggregate(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


class MaxPool(AveragePool):
    """Keeps the largest value in each channel of the feature map.

        z_c = maximum over positions of x_c

    Args:
        in_channels: The number of channels in the feature map, and so the size of the output.
    """

    pool_type = "max"

    def aggregate(self, x: Tensor) -> Tensor:
        return x.amax((2, 3))


class GeMPool(AveragePool):
    """Computes the generalised mean of each channel (Radenović, Tolias and Chum 2018).

        z_c = (mean over positions of max(x_c, 0)^p)^(1/p)

    Args:
        in_channels: The number of channels in the feature map, and so the size of the output.
        p: The initial power. It is learned, and stays within [1, 10]. At 1 the pool is an average,
            and a larger power brings it closer to the maximum.
    """

    pool_type = "gem"

    def __init__(self, in_channels: int, *, p: float = 3.0) -> None:
        super().__init__(in_channels)
        require_between("p", p, 1, 10)
        self.raw_p = nn.Parameter(torch.tensor(float(p)))

    def aggregate(self, x: Tensor) -> Tensor:
        p = bounded(self.raw_p, 1.0, 10.0)
        x = x.clamp_min(1e-6)
        # After dividing by the peak, the mean of the powers can neither overflow nor vanish.
        peak = x.detach().amax((2, 3), keepdim=True)
        powers = ((x / peak).log() * p).exp()
        return powers.mean((2, 3)) ** (1 / p) * peak.flatten(1)


class TokenPool(AveragePool):
    """Returns the backbone's own embedding: its class token, or its attention pool's output.

        z = token

    Args:
        in_channels: The size of the token, and so of the output.
    """

    # The model passes the token as a map with one position, whose average is the token itself.
    pool_type = "cls"
