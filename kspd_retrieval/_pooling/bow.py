"""The bag of visual words (Sivic and Zisserman 2003)."""

from torch import Tensor

from .._errors import require_count
from .base import Pool
from .codebook import Codebook
from .vectors import local_descriptors, signed_sqrt, unit


class BagOfWordsPool(Pool):
    """The mean of `h(x)`, a histogram over the codewords, then its square root. See `Codebook` for h."""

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
