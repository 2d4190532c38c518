"""Codewords in the space of local descriptors, and the assignment `h(x)` to them."""

import torch
from torch import Tensor, nn

from .._errors import KSPDError, require_between, require_count
from .vectors import unit


def kmeans(points: Tensor, k: int, rounds: int = 10) -> Tensor:
    """Lloyd's algorithm from a seeded choice of the points: (n, d) to (k, d)."""
    if k > len(points):
        raise KSPDError(
            f"The pool has {k:,} codewords, but the training images give only {len(points):,} local "
            "descriptors. Lower its option codewords, or use more or larger images."
        )
    centres = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:k]]
    for _ in range(rounds):
        nearest = (points @ centres.T - centres.square().sum(1) / 2).argmax(1)
        counts = nearest.bincount(minlength=k)[:, None]
        means = torch.zeros_like(centres).index_add_(0, nearest, points) / counts.clamp_min(1)
        centres = torch.where(counts > 0, means, centres)
    return centres


class Codebook(nn.Module):
    """`h(x) = softmax(γ⟨x, μ_m⟩)` for unit x and μ_m, or if `hard` its one-hot form."""

    def __init__(self, channels: int, codewords: int, gamma: float, hard: bool) -> None:
        super().__init__()
        require_count("codewords", codewords)
        require_between("gamma", gamma, 1e-3, 1e3)
        self.gamma, self.hard = gamma, hard
        self.centres = nn.Parameter(unit(torch.randn(codewords, channels)))

    def fit(self, descriptors: Tensor) -> None:
        self.centres.copy_(kmeans(unit(descriptors), len(self.centres)))

    def forward(self, descriptors: Tensor) -> Tensor:
        """Unit descriptors (..., d) to assignments (..., M)."""
        soft = (self.gamma * descriptors @ unit(self.centres.to(descriptors.dtype)).T).softmax(-1)
        if not self.hard:
            return soft
        one_hot = torch.zeros_like(soft).scatter_(-1, soft.argmax(-1, keepdim=True), 1)
        return one_hot + (soft - soft.detach())  # The hard value, with the soft form's gradient.
