"""`f(K)` by eigendecomposition, with the Daleckii-Krein backward pass.

With `K = U diag(λ) Uᵀ`, and `G` the symmetric part of the gradient at `f(K)`:

    dJ/dK = U (L ∘ Uᵀ G U) Uᵀ        L_ij = (f(λ_i) - f(λ_j)) / (λ_i - λ_j), or f'(λ_i) on a tie
    dJ/dα = Σ_i (Uᵀ G U)_ii λ_i^α log λ_i
"""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .products import product, symmetric_product, transpose_into
from .shift import add_shift_gradient, shift_of
from .threads import over_batch


def _finite(x: Tensor) -> Tensor:
    """Which matrices of a batch hold only finite values. Two reductions cost less than a mask."""
    return x.amax((1, 2)).isfinite() & x.amin((1, 2)).isfinite()


def _decompose(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues and eigenvectors. A matrix that is not finite gets NaN eigenvalues, and is overwritten."""
    finite = _finite(matrices)
    if not finite.all():
        matrices[~finite] = 0
    values = None
    with suppress(torch.linalg.LinAlgError):
        # The transpose of a symmetric matrix is the column-major copy that LAPACK wants.
        values, vectors = torch.linalg.eigh(matrices.mT, UPLO="U")
    # In fp32 LAPACK can fail on a singular matrix, and more often returns NaN than raises.
    if values is None or not (values.sum() + vectors.sum()).isfinite():
        exact = torch.linalg.eigh(matrices.cpu().double())
        values, vectors = (part.to(matrices.dtype).to(matrices.device) for part in exact)
    return values.masked_fill_(~finite[:, None], torch.nan), vectors


def _divided_differences(values: Tensor, alpha: float | None) -> Tensor:
    """L, free of cancellation: with λ_j the larger and u = log(λ_i / λ_j), it is

    `λ_j^(α-1) expm1(αu) / expm1(u)` for the power, and `λ_j^-1 u / expm1(u)` for the logarithm.
    """
    if alpha == 0.5:  # The square root has a form with no exponential.
        roots = values.sqrt()
        return (roots[:, :, None] + roots[:, None, :]).reciprocal_()
    logs = values.log()
    # On a tie, a u just below 0 gives the quotient its limit.
    u = (logs[:, :, None] - logs[:, None, :]).abs_().clamp_min_(1e-18).neg_()
    denominator = u.expm1()
    quotient = (u if alpha is None else u.mul_(alpha).expm1_()).div_(denominator)
    exponent = -1 if alpha is None else alpha - 1
    slopes = values**exponent
    of_larger = torch.minimum if exponent < 0 else torch.maximum
    return quotient.mul_(of_larger(slopes[:, :, None], slopes[:, None, :], out=denominator))


class _Eigh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, exponent: Tensor | None, eps: float, backward: bool) -> Tensor:
        alpha = None if exponent is None else exponent.item()
        shifts = shift_of(matrices, eps)
        out = matrices.new_empty(matrices.shape)
        eigenvalues = matrices.new_empty(matrices.shape[:2])
        bases = matrices.new_empty(matrices.shape if backward else (len(matrices), 0, 0))

        def work(matrix: Tensor, shift: Tensor, result: Tensor, values: Tensor, basis: Tensor) -> None:
            shifted = transpose_into(result, matrix).lerp_(matrix, 0.5)
            shifted.diagonal(dim1=1, dim2=2).add_(shift)
            found, vectors = _decompose(shifted)
            # No true eigenvalue is below the shift; only rounding puts one there.
            torch.maximum(found, shift, out=values)
            mapped = values.log() if alpha is None else values**alpha + 0 * values  # NaN**0 is 1
            symmetric_product(vectors * mapped[:, None, :], vectors, result)
            if backward:
                basis.copy_(vectors.mT)

        over_batch(work, matrices, shifts, out, eigenvalues, bases)
        ctx.alpha, ctx.eps = alpha, eps
        ctx.save_for_backward(shifts, eigenvalues, bases)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        shifts, eigenvalues, bases = ctx.saved_tensors
        out = grads.new_empty(grads.shape)
        diagonals = torch.empty_like(eigenvalues)

        def work(grad: Tensor, values: Tensor, basis: Tensor, result: Tensor, diagonal: Tensor) -> None:
            symmetric = transpose_into(result, grad).lerp_(grad, 0.5)
            rotated = symmetric_product(product(basis, symmetric.mT), basis, result)
            diagonal.copy_(rotated.diagonal(dim1=1, dim2=2))
            rotated.mul_(_divided_differences(values, ctx.alpha))
            vectors = transpose_into(torch.empty_like(basis), basis)
            symmetric_product(product(vectors, rotated.mT), vectors, result)

        over_batch(work, grads, eigenvalues, bases, out, diagonals)
        add_shift_gradient(out, shifts, ctx.eps)
        at_alpha = None
        if ctx.needs_input_grad[1]:
            at_alpha = (diagonals * eigenvalues**ctx.alpha * eigenvalues.log()).sum()
        return out, at_alpha, None, None


def by_eigh(matrices: Tensor, alpha: Tensor | None, eps: float) -> Tensor:
    """The power `alpha` of (B, d, d), or the logarithm if it is None."""
    backward = torch.is_grad_enabled() and (matrices.requires_grad or (alpha is not None and alpha.requires_grad))
    return _Eigh.apply(matrices, alpha, eps, backward)
