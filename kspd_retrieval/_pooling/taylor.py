"""Kernel pooling (Cui, Zhou, Wang, Liu, Lin and Belongie 2017)."""

import math

import torch
from torch import Tensor, nn

from .._errors import require_between, require_count
from .base import Pool
from .sketch import TensorSketch
from .vectors import local_descriptors, signed_sqrt, unit


class TaylorPool(Pool):
    """Approximates a Gaussian kernel between local descriptors of unit length by its Taylor series.

        exp(-γ‖x - y‖²) ∝ Σ_k (2γ)^k / k! · ⟨x, y⟩^k

    Order 1 is the mean of the local descriptors. Each higher order k is the mean of a Tensor Sketch
    of `x ⊗ ... ⊗ x`. Each order has a learned weight, which starts at the square root of its
    coefficient in the series. The output joins the orders, after a signed square root and at unit
    length. It has `d + (order - 1) · dim` values.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels. d is the number that remain.
        order: The highest order of the series, at least 2.
        dim: The size of the sketch of each order above 1.
        gamma: γ, which sets the initial weights. A larger value favours the higher orders.
    """

    pool_type = "taylor"

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 0,
        order: int = 4,
        dim: int = 4096,
        gamma: float = 1.0,
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("order", order, 2)
        require_count("dim", dim)
        require_between("gamma", gamma, 1e-3, 100)
        self.set_size(self.channels + (order - 1) * dim)
        self.sketch = TensorSketch(self.channels, dim, order)
        series = [(2 * gamma) ** k / math.factorial(k) for k in range(1, order + 1)]
        self.weights = nn.Parameter(torch.tensor(series).sqrt())

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = unit(local_descriptors(x))
        higher_orders = self.sketch(descriptors) * self.weights[1:, None]
        first_order = descriptors.mean(1) * self.weights[0]
        return torch.cat([first_order, higher_orders.flatten(1)], 1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
