"""Packs a symmetric matrix into a vector."""

import torch
from torch import Tensor, nn


def triangle_size(d: int) -> int:
    return d * (d + 1) // 2


class Triangle(nn.Module):
    """Packs matrices (..., d, d) into their upper triangles (..., d(d+1)/2), row by row.

    Attributes:
        positions: The index of each packed value in the flattened matrix.
        diagonal: Whether each packed value lies on the diagonal.
    """

    positions: Tensor
    diagonal: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        rows, columns = torch.triu_indices(d, d)
        self.register_buffer("positions", rows * d + columns, persistent=False)
        self.register_buffer("diagonal", rows == columns, persistent=False)

    def forward(self, matrices: Tensor) -> Tensor:
        flat = matrices.flatten(-2)
        # On the CPU, `gather` runs over the batch in parallel in both passes. The backward pass of
        # `index_select` does not.
        return flat.gather(-1, self.positions.expand(*flat.shape[:-1], -1))

    def isometric(self, packed: Tensor) -> Tensor:
        """Scale the values off the diagonal by √2, so that inner products equal the matrices'."""
        return torch.where(self.diagonal, packed, packed * 2**0.5)
