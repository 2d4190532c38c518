"""Random Maclaurin features (Kar and Karnick 2012)."""

from torch import Tensor

from .._errors import require_count
from .base import Pool
from .vectors import local_descriptors, random_signs, signed_sqrt


class MaclaurinPool(Pool):
    """Approximates a polynomial kernel between local descriptors x with random features.

        φ_i(x) = ⟨w_1i, x⟩ · ... · ⟨w_ki, x⟩ / sqrt(dim)        z = mean over positions of φ(x)

    The w are fixed vectors of random signs. In expectation, `φ(x)` and `φ(y)` have the inner
    product `⟨x, y⟩^k`. The output is the signed square root of z, at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels.
        order: k, the degree of the kernel, at least 2.
        dim: The number of random features, and so the size of the output.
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
