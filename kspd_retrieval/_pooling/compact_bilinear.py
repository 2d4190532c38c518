"""Compact bilinear pooling (Gao, Beijbom, Zhang and Darrell 2016)."""

from torch import Tensor

from .._errors import require_count
from .base import Pool
from .sketch import TensorSketch
from .vectors import local_descriptors, signed_sqrt


class CompactBilinearPool(Pool):
    """A Tensor Sketch of the mean of `x ⊗ x` in `dim` values. Its kernel is `⟨x, y⟩²`, in expectation."""

    pool_type = "compact_bilinear"

    def __init__(self, in_channels: int, *, reduce_to: int = 0, dim: int = 8192) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("dim", dim)
        self.set_size(dim)
        self.sketch = TensorSketch(self.channels, dim, order=2)

    def aggregate(self, x: Tensor) -> Tensor:
        return self.sketch(local_descriptors(x))[:, 0]

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
