"""Defines the codebook, the learned cluster centres to which local descriptors are assigned."""

import torch
from torch import Tensor, nn

from .._errors import KSPDError, require_between, require_count
from .vectors import unit


def kmeans(points: Tensor, k: int, rounds: int = 10) -> Tensor:
    """Return k centres (k, d) for the points (n, d), by Lloyd's algorithm from a seeded start."""
    if k > len(points):
        raise KSPDError(
            f"The pool has {k:,} codewords, but the training images have only {len(points):,} "
            "local descriptors. Lower its option codewords, or use more or larger images."
        )
    generator = torch.Generator().manual_seed(0)
    centres = points[torch.randperm(len(points), generator=generator)[:k]]
    for _ in range(rounds):
        # The nearest centre c is the one with the largest ⟨x, c⟩ - ‖c‖² / 2.
        nearest = (points @ centres.T - centres.square().sum(1) / 2).argmax(1)
        counts = nearest.bincount(minlength=k)[:, None]
        means = torch.zeros_like(centres).index_add_(0, nearest, points) / counts.clamp_min(1)
        centres = torch.where(counts > 0, means, centres)  # An empty cluster keeps its centre.
    return centres


class Codebook(nn.Module):
    """Assigns local descriptors x to M learned codewords μ_m, with both at unit length.

        h(x) = softmax over m of γ⟨x, μ_m⟩

    If `hard` is set, h(x) is instead one-hot, at the nearest codeword.
    """

    def __init__(self, channels: int, codewords: int, gamma: float, hard: bool) -> None:
        super().__init__()
        require_count("codewords", codewords)
        require_between("gamma", gamma, 1e-3, 1e3)
        self.gamma = gamma
        self.hard = hard
        self.centres = nn.Parameter(unit(torch.randn(codewords, channels)))

    def fit(self, descriptors: Tensor) -> None:
        self.centres.copy_(kmeans(unit(descriptors), len(self.centres)))

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map local descriptors of unit length (..., d) to their assignments (..., M)."""
        centres = unit(self.centres.to(descriptors.dtype))
        soft = (self.gamma * descriptors @ centres.T).softmax(-1)
        if not self.hard:
            return soft
        one_hot = torch.zeros_like(soft).scatter_(-1, soft.argmax(-1, keepdim=True), 1)
        # This has the value of the hard assignment, and the gradient of the soft one.
        return one_hot + (soft - soft.detach())
