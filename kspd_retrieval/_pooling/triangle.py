"""Packing a symmetric matrix into a vector."""

import torch
from torch import Tensor, nn


def triangle_size(d: int) -> int:
    return d * (d + 1) // 2


class Triangle(nn.Module):
    """(..., d, d) to its upper triangle with the diagonal, row by row: (..., d(d+1)/2)."""

    positions: Tensor
    diagonal: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(d, d)
        self.register_buffer("positions", rows * d + columns, persistent=False)
        self.register_buffer("diagonal", rows == columns, persistent=False)

    def forward(self, matrices: Tensor) -> Tensor:
        flat = matrices.flatten(-2)
        # On the CPU, gather and its backward run over the batch in parallel; index_select's does not.
        return flat.gather(-1, self.positions.expand(*flat.shape[:-1], -1))

    def isometric(self, packed: Tensor) -> Tensor:
        """Weigh the entries that stand for two, so that inner products are those of the matrices."""
        return torch.where(self.diagonal, packed, packed * 2**0.5)
