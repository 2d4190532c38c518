"""Random Maclaurin features (Kar and Karnick 2012)."""

from torch import Tensor

from .._errors import require_count
from .base import Pool
from .vectors import local_descriptors, random_signs, signed_sqrt


class MaclaurinPool(Pool):
    """`z_i = mean of Π_k ⟨w_ki, x⟩` over `order` fixed vectors of random signs, for `dim` values.

    Its kernel is `⟨x, y⟩^order`, in expectation.
    """

    pool_type = "maclaurin"
    signs: Tensor

    def __init__(self, in_channels: int, *, reduce_to: int = 0, order: int = 2, dim: int = 8192) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("order", order, 2)
        require_count("dim", dim)
        self.set_size(dim, weights=order * self.channels * dim)
        self.register_buffer("signs", random_signs(order, self.channels, dim))

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = local_descriptors(x)
        first, *others = self.signs.to(x.dtype)
        features = descriptors @ first
        for signs in others:
            features = features * (descriptors @ signs)
        return features.mean(1) / self.out_features**0.5

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
