"""High-order moments: HORDE (Jacob, Picard, Histace and Klein, ICCV 2019)."""

import torch
from torch import Tensor, nn

from .._errors import require_choice, require_count
from .base import Pool
from .vectors import inverse_sqrt, local_descriptors, random_signs, unit


class HORDEPool(Pool):
    """The moments of orders 2 to `order`, in `dim` values each: the mean over positions of

        φ_k(x) = W_1ᵀx ⊙ ... ⊙ W_kᵀx

    The W start as random signs, where the kernel of order k is `⟨x, y⟩^k` in expectation.

    Args:
        projections: "cascade" learns one W for each factor, `φ_k = φ_(k-1) ⊙ W_kᵀx`. "trained" learns
            separate ones for each order. "fixed" is the cascade, left random.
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
        self.order, self.dim, self.separate = order, dim, projections == "trained"
        count = order * (order + 1) // 2 - 1 if self.separate else order
        self.set_size((order - 1) * dim, weights=count * self.channels * dim)
        # Stored at a linear layer's usual scale, so that the usual learning rates move them.
        factors = random_signs(count, self.channels, dim) / self.channels**0.5
        if projections == "fixed":
            self.register_buffer("factors", factors)
        else:
            self.factors = nn.Parameter(factors)

    def aggregate(self, x: Tensor) -> Tensor:
        descriptors = local_descriptors(x) * self.channels**0.5
        projected = (descriptors @ factor.to(x.dtype) for factor in self.factors)
        moments, features = [], next(projected)
        for k in range(2, self.order + 1):
            if self.separate and k > 2:
                features = next(projected)
                for _ in range(k - 2):
                    features = features * next(projected)
            features = features * next(projected)
            moments.append(features.mean(1))
        return torch.cat(moments, 1) / self.dim**0.5

    def reduce(self, x: Tensor) -> Tensor:
        # `normalize` undoes any scale of the map. This one keeps its high powers within fp32.
        x = super().reduce(x)
        return x * inverse_sqrt(x.detach().square().sum(1, keepdim=True).amax((2, 3), keepdim=True))

    def normalize(self, pooled: Tensor) -> Tensor:
        return unit(pooled.unflatten(1, (self.order - 1, self.dim))).flatten(1) / (self.order - 1) ** 0.5
