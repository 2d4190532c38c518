"""Computes the shift that makes a singular matrix definite: `K + eps · mean(diag(K)) · I`."""

from torch import Tensor

FLOOR = 1e-20


def shift_of(matrices: Tensor, eps: float) -> Tensor:
    """Return the shift (B, 1) of each matrix. Its floor keeps the result finite for K = 0."""
    return (eps * matrices.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)).clamp_min(FLOOR)


def add_shift_gradient(grad: Tensor, shift: Tensor, eps: float) -> None:
    """Turn the gradient of the shifted matrix into the gradient of K, in place."""
    diagonal = grad.diagonal(dim1=1, dim2=2)
    diagonal.add_(eps * diagonal.mean(1, keepdim=True) * (shift > FLOOR))
