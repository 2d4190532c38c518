"""Compact bilinear pooling (Gao, Beijbom, Zhang and Darrell 2016)."""

from torch import Tensor

from .._errors import require_count
from .base import Pool
from .sketch import TensorSketch
from .vectors import local_descriptors, signed_sqrt


class CompactBilinearPool(Pool):
    """Approximates bilinear pooling of the local descriptors x with a short random sketch.

        z = mean over positions of TensorSketch(x ⊗ x)

    In expectation, the sketches of x and y have the inner product `⟨x, y⟩²`. The output is the
    signed square root of z, at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels.
        dim: The size of the sketch, and so of the output.
    """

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
