"""Kernel pooling (Cui, Zhou, Wang, Liu, Lin and Belongie 2017)."""

import math

import torch
from torch import Tensor, nn

from .._errors import require_between, require_count
from .base import Pool
from .sketch import TensorSketch
from .vectors import local_descriptors, signed_sqrt, unit


class TaylorPool(Pool):
    """The Gaussian kernel's Taylor series on unit descriptors, from order 1 to `order`:

        exp(-γ‖x - y‖²) ∝ Σ_k (2γ)^k / k! · ⟨x, y⟩^k

    Order 1 is exact, and each later one is a sketch of `dim` values. The weights start there and are learned.
    """

    pool_type = "taylor"

    def __init__(
        self, in_channels: int, *, reduce_to: int = 0, order: int = 4, dim: int = 4096, gamma: float = 1.0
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
        higher = self.sketch(descriptors) * self.weights[1:, None]
        return torch.cat([descriptors.mean(1) * self.weights[0], higher.flatten(1)], 1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
