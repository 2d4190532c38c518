"""The bag of visual words (Sivic and Zisserman 2003)."""

from torch import Tensor

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .vectors import local_descriptors, signed_sqrt, unit


class BagOfWordsPool(Pool):
    """Computes a histogram of the local descriptors x over M learned codewords μ_m.

        h(x) = softmax over m of γ⟨x, μ_m⟩        z = mean over positions of h(x)

    Both x and μ_m are scaled to unit length. The output is the square root of z, at unit length.

    Args:
        in_channels: The number of channels in the feature map.
        reduce_to: A wider map is first reduced to this many channels, by a learned 1x1
            convolution. 0 keeps all channels.
        codewords: M, the number of codewords, which is also the size of the output.
        gamma: γ, the sharpness of the assignment. A larger value favours the nearest codeword.
        hard: Whether h(x) is one-hot, at the nearest codeword. The backward pass
            still uses the softmax.
    """

    pool_type = "bow"

    def __init__(
        self,
        in_channels: int,
        *,
        reduce_to: int = 0,
        codewords: int = 1024,
        gamma: float = 20.0,
        hard: bool = False,
    ) -> None:
        super().__init__(in_channels, reduce_to)
        require_count("codewords", codewords)
        self.set_size(codewords, weights=codewords * self.channels)
        self.codebook = Codebook(self.channels, codewords, gamma, hard)

    def fit(self, descriptors: Tensor) -> None:
        self.codebook.fit(descriptors)

    def aggregate(self, x: Tensor) -> Tensor:
        return self.codebook(unit(local_descriptors(x))).mean(1)

    def normalize(self, pooled: Tensor) -> Tensor:
        return signed_sqrt(pooled)
