"""High-order moments: HORDE (Jacob, Picard, Histace and Klein, ICCV 2019)."""

import torch
from torch import Tensor, nn

from .._errors import require_choice, require_count
from .base import Pool
from .vectors import inverse_sqrt, local_descriptors, random_signs, unit


class HORDEPool(Pool):
    """Approximates the higher moments of the local descriptors x, for the orders k = 2 to `order`.

        φ_k(x) = W_1ᵀx ⊙ ... ⊙ W_kᵀx        z_k = mean over positions of φ_k(x)

    The matrices W start as random signs. In expectation, the inner product of `φ_k(x)` and `φ_k(y)`
    is then proportional to `⟨x, y⟩^k`. The output joins all z_k with equal weight, at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels.
        order: The highest order, at least 2.
        dim: The size of each z_k. The output has `(order - 1) · dim` values.
        projections: "cascade" learns one W for each factor, and shares it between the orders, so
            that `φ_k = φ_(k-1) ⊙ W_kᵀx`. "trained" learns separate matrices for each order.
            "fixed" is the cascade with matrices that stay random.
    """

    pool_type = "horde"
    factors: Tensor

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 512,
        order: int = 5,
        dim: int = 8192,
        projections: str = "cascade",
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("order", order, 2)
        require_count("dim", dim)
        require_choice("kind of projections", projections, ("cascade", "trained", "fixed"))
        self.order = order
        self.dim = dim
        self.separate = projections == "trained"
        # Separate matrices need k factors for each order k.
        factor_count = order * (order + 1) // 2 - 1 if self.separate else order
        self.set_size((order - 1) * dim, weights=factor_count * self.channels * dim)
        # The signs are stored at a linear layer's usual scale, so that usual learning rates suit
        # them. `aggregate` undoes that scale.
        factors = random_signs(factor_count, self.channels, dim) / self.channels**0.5
        if projections == "fixed":
            self.register_buffer("factors", factors)
        else:
            self.factors = nn.Parameter(factors)

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = local_descriptors(x) * self.channels**0.5
        projected = (descriptors @ factor.to(x.dtype) for factor in self.factors)
        moments = []
        features = next(projected)
        for k in range(2, self.order + 1):
            # Order k multiplies a product of k - 1 factors by one more. The cascade reuses the
            # previous order's product, whereas separate matrices start a new one.
            if self.separate and k > 2:
                features = next(projected)
                for _ in range(k - 2):
                    features = features * next(projected)
            features = features * next(projected)
            moments.append(features.mean(1))
        return torch.cat(moments, 1) / self.dim**0.5

    def reduce(self, x: Tensor) -> Tensor:
        # Scale the longest local descriptor to unit length, so that high powers stay within fp32.
        # This does not change the output, because `normalize` removes any scale.
        x = super().reduce(x)
        squared_lengths = x.detach().square().sum(1, keepdim=True)
        return x * inverse_sqrt(squared_lengths.amax((2, 3), keepdim=True))

    def normalize(self, pooled: Tensor) -> Tensor:
        moments = pooled.unflatten(1, (self.order - 1, self.dim))
        return unit(moments).flatten(1) / (self.order - 1) ** 0.5
