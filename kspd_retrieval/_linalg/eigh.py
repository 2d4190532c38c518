"""The solver "eigh": computes `f(K)` by eigendecomposition, with the Daleckii-Krein gradient.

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


def _is_finite(x: Tensor) -> Tensor:
    """Return whether each matrix of a batch is finite. Two reductions are cheaper than a mask."""
    return x.amax((1, 2)).isfinite() & x.amin((1, 2)).isfinite()


def _decompose(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues (B, d) and the eigenvectors (B, d, d), as columns.

    A matrix that is not finite is overwritten with zeros, and its eigenvalues are NaN.
    """
    finite = _is_finite(matrices)
    if not finite.all():
        matrices[~finite] = 0
    values = None
    with suppress(torch.linalg.LinAlgError):
        # The transpose of a symmetric matrix is the column-major copy that LAPACK wants.
        values, vectors = torch.linalg.eigh(matrices.mT, UPLO="U")
    # In fp32, LAPACK can fail on a singular matrix. It then returns NaN more often than it raises.
    if values is None or not (values.sum() + vectors.sum()).isfinite():
        values, vectors = torch.linalg.eigh(matrices.cpu().double())
        values = values.to(matrices.dtype).to(matrices.device)
        vectors = vectors.to(matrices.dtype).to(matrices.device)
    return values.masked_fill_(~finite[:, None], torch.nan), vectors


def _divided_differences(values: Tensor, alpha: float | None) -> Tensor:
    """Return the matrix L, (B, d, d), for the eigenvalues (B, d), in a form with no cancellation.

    With λ_j the larger of the two eigenvalues, and u = log(λ_i / λ_j):

        L_ij = λ_j^(α-1) expm1(αu) / expm1(u)        for the power
        L_ij = λ_j^-1 u / expm1(u)                   for the logarithm, where `alpha` is None
    """
    if alpha == 0.5:  # For the square root, L_ij is simply 1 / (√λ_i + √λ_j).
        roots = values.sqrt()
        return (roots[:, :, None] + roots[:, None, :]).reciprocal_()
    logs = values.log()
    # On a tie, u is moved just below 0, where the quotient equals its limit.
    u = (logs[:, :, None] - logs[:, None, :]).abs_().clamp_min_(1e-18).neg_()
    denominator = u.expm1()
    if alpha is None:
        numerator = u
        exponent = -1.0
    else:
        numerator = u.mul_(alpha).expm1_()
        exponent = alpha - 1
    quotient = numerator.div_(denominator)

    powers = values**exponent
    # Under a negative exponent, the larger eigenvalue has the smaller power.
    pick = torch.minimum if exponent < 0 else torch.maximum
    power_of_larger = pick(powers[:, :, None], powers[:, None, :], out=denominator)  # Reuse memory.
    return quotient.mul_(power_of_larger)


class _Eigh(torch.autograd.Function):
    """Each pass defines `work` for one slice of the batch, which writes its results in place.

    `bases` contains Uᵀ for each matrix. `result` also serves as scratch space until the last step.
    """

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, exponent: Tensor | None, eps: float, needs_gradient: bool) -> Tensor:
        alpha = None if exponent is None else exponent.item()
        shifts = shift_of(matrices, eps)
        out = matrices.new_empty(matrices.shape)
        eigenvalues = matrices.new_empty(matrices.shape[:2])
        bases = matrices.new_empty(matrices.shape if needs_gradient else (len(matrices), 0, 0))

        def work(matrix: Tensor, shift: Tensor, result: Tensor, values: Tensor, basis: Tensor) -> None:
            shifted = transpose_into(result, matrix).lerp_(matrix, 0.5)  # (K + Kᵀ) / 2
            shifted.diagonal(dim1=1, dim2=2).add_(shift)
            computed_values, vectors = _decompose(shifted)
            # No true eigenvalue is below the shift; only rounding puts one there.
            torch.maximum(computed_values, shift, out=values)
            # Adding `0 * values` keeps a NaN, which the power 0 would turn into 1.
            mapped = values.log() if alpha is None else values**alpha + 0 * values
            symmetric_product(vectors * mapped[:, None, :], vectors, result)  # U f(λ) Uᵀ
            if needs_gradient:
                basis.copy_(vectors.mT)

        over_batch(work, matrices, shifts, out, eigenvalues, bases)
        ctx.alpha = alpha
        ctx.eps = eps
        ctx.save_for_backward(shifts, eigenvalues, bases)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        shifts, eigenvalues, bases = ctx.saved_tensors
        out = grads.new_empty(grads.shape)
        diagonals = torch.empty_like(eigenvalues)

        def work(grad: Tensor, values: Tensor, basis: Tensor, result: Tensor, diagonal: Tensor) -> None:
            symmetric = transpose_into(result, grad).lerp_(grad, 0.5)  # G
            rotated = symmetric_product(product(basis, symmetric.mT), basis, result)  # Uᵀ G U
            diagonal.copy_(rotated.diagonal(dim1=1, dim2=2))
            rotated.mul_(_divided_differences(values, ctx.alpha))
            vectors = transpose_into(torch.empty_like(basis), basis)
            symmetric_product(product(vectors, rotated.mT), vectors, result)  # U (L ∘ Uᵀ G U) Uᵀ

        over_batch(work, grads, eigenvalues, bases, out, diagonals)
        add_shift_gradient(out, shifts, ctx.eps)
        alpha_grad = None
        if ctx.needs_input_grad[1]:
            alpha_grad = (diagonals * eigenvalues**ctx.alpha * eigenvalues.log()).sum()
        return out, alpha_grad, None, None


def by_eigh(matrices: Tensor, alpha: Tensor | None, eps: float) -> Tensor:
    """Return the power `alpha` of the shifted matrices (B, d, d), or their logarithm for None."""
    learns_alpha = alpha is not None and alpha.requires_grad
    needs_gradient = torch.is_grad_enabled() and (matrices.requires_grad or learns_alpha)
    return _Eigh.apply(matrices, alpha, eps, needs_gradient)
