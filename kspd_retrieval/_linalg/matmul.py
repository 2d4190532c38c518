"""The solver "matmul": computes `f(K)` from matrix products alone.

It needs no decomposition, never waits for the device, and uses only operators that ONNX has.

Let `A` be the shifted matrix and `s` its trace. The eigenvalues `t` of `A / s` lie in about
[eps/d, 1]. We call the following sequence the ladder, and each F_m a rung:

    F_0 = A / s,    F_(m+1) = 2 F_m - F_m²

F_m has the eigenvalues `1 - (1 - t)^(2^m)`. As a function of `t`, that is a smooth step from 0 to 1
near `t = 2^-m`. With one step in each octave, a weighted sum fits `t^α` or `log t` closely:

    f(A / s) ≈ w·I + Σ_m w_m F_m

The weights come from a least-squares fit, which is linear in its target. Writing `t^α` as a Taylor
series around α = 1/2 therefore makes each weight a polynomial in α, whose coefficients depend only
on d and eps. The coefficients are fitted once, in fp64. The device evaluates the polynomial in its
own precision, and autograd differentiates it.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from .fused import climb
from .products import is_captured, is_exported, product
from .shift import add_shift_gradient, shift_of

# With a smaller shift, rounding can make an eigenvalue negative, and the ladder then diverges.
MIN_EPS = 1e-5
_TAYLOR_TERMS = 48


@functools.cache
def _fit(d: int, eps: float) -> list[list[float]]:
    """Fit the weights of (I, F_0, F_1, ...) to each target function, and return them as rows.

    There is one row for each Taylor term of the power, and a last row for the logarithm.
    """
    # Without torch's modes, this computes real numbers even while a model is being exported.
    with _disable_current_modes(), torch.device("cpu"):
        lowest = eps / (1 + eps) / d
        t = torch.logspace(math.log10(lowest / 2), 0, 600, dtype=torch.float64)[:, None]
        rung_count = math.ceil(-math.log2(lowest)) + 3
        doublings = 2.0 ** torch.arange(rung_count, dtype=torch.float64)
        rungs = -(doublings * (-t).log1p()).expm1()  # 1 - (1 - t)^(2^m)
        basis = torch.cat([torch.ones_like(t), rungs], 1)

        k = torch.arange(_TAYLOR_TERMS, dtype=torch.float64)
        taylor_terms = t.sqrt() * t.log() ** k / (k + 1).lgamma().exp()  # √t (log t)^k / k!
        targets = torch.cat([taylor_terms, t.log()], 1)
        emphasis = t**-0.25  # Errors at small eigenvalues count for more.
        return (torch.linalg.pinv(basis * emphasis) @ (targets * emphasis)).T.tolist()


@torch.compiler.assume_constant_result
def _coefficients(d: int, eps: float) -> list[list[float]]:
    """Return `_fit` as a constant. torch.compile would trace through `functools.cache` alone."""
    return _fit(d, eps)


@functools.cache
def _coefficients_on_device(d: int, eps: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `_fit` as a tensor that stays on the device.

    Copying it to a GPU in every call would wait for the device, and rule out a CUDA graph.
    """
    with torch.inference_mode(False):
        return torch.tensor(_fit(d, eps), dtype=dtype, device=device)


def _weights(alpha: Tensor | None, like: Tensor, eps: float) -> Tensor:
    """Return the weights of (I, F_0, F_1, ...), for matrices of the size and dtype of `like`."""
    if is_captured() or type(like) is not Tensor:  # A tracer's tensors must not enter the cache.
        table = _coefficients(guard_scalar(int(like.shape[-1])), guard_scalar(eps))
        coefficients = torch.tensor(table, dtype=like.dtype, device=like.device)
    else:
        coefficients = _coefficients_on_device(like.shape[-1], eps, like.dtype, like.device)
    if alpha is None:
        return coefficients[-1]
    terms = (alpha - 0.5) ** torch.arange(_TAYLOR_TERMS, dtype=like.dtype, device=like.device)
    weights = (terms[:, None] * coefficients[:-1]).sum(0)
    # An α out of range results in NaN, because raising an error would have to wait for the device.
    return torch.where((alpha > 0) & (alpha <= 1), weights, torch.nan)


def _ladder(matrices: Tensor, weights: Tensor, shift: Tensor, scale: Tensor, kept: list[Tensor] | None) -> Tensor:
    """Return `w·I + Σ w_m F_m`. If `kept` is a list, every rung F_m is appended to it."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    rung = ((matrices + matrices.mT) / 2 + shift[:, None] * identity) / scale
    out = weights[0] * identity + weights[1] * rung
    for m in range(2, weights.shape[0]):
        if kept is not None:
            kept.append(rung)
        square = product(rung, rung)
        if is_exported():
            # `lerp` and `addcmul_` are slow to trace, and become many operators in ONNX.
            rung = 2 * rung - square
            out = out + weights[m] * rung
        else:
            rung = torch.lerp(square, rung, 2.0)  # 2F - F², in one pass
            out.addcmul_(weights[m], rung)
    if kept is not None:
        kept.append(rung)
    return out


class _Ladder(torch.autograd.Function):
    """`_ladder`, with a backward pass that needs only one product for each rung."""

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, weights: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        rungs: list[Tensor] = []
        out = _ladder(matrices, weights, shift, scale, rungs)
        ctx.eps = eps
        ctx.save_for_backward(weights, shift, scale, *rungs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        weights, shift, scale, *rungs = ctx.saved_tensors
        grad = (grad + grad.mT) / 2
        # The state B is the gradient of the current rung: B ← 2B - F B - (F B)ᵀ + w_m G.
        state = weights[-1] * grad
        for m in reversed(range(len(rungs) - 1)):
            half = state - product(rungs[m], state.mT)
            state = (half + half.mT).addcmul_(weights[m + 1], grad)
        matrices_grad = state.div_(scale)
        add_shift_gradient(matrices_grad, shift, ctx.eps)

        weights_grad = None
        if ctx.needs_input_grad[1]:
            for_identity = grad.diagonal(dim1=1, dim2=2).sum()
            for_rungs = [(grad * rung).sum() for rung in rungs]
            weights_grad = torch.stack([for_identity, *for_rungs])
        return matrices_grad, weights_grad, None, None, None


def _fused_ladder(matrices: Tensor, weights: Tensor, scale: Tensor, eps: float, keep: bool) -> Tensor:
    """Compute `_ladder` with the Triton kernels. Autograd handles the shift and the identity."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    # F_0 = (K + Kᵀ + 2 · shift · I) / (2 · scale)
    shift = shift_of(matrices, eps)[:, None]
    first = torch.addcmul(matrices + matrices.mT, shift, identity, value=2) / (2 * scale)
    sum_of_rungs, _ = climb(first, weights[1:], keep)
    return torch.addcmul(sum_of_rungs, weights[0], identity)


def by_matmul(matrices: Tensor, alpha: Tensor | None, eps: float, fused: bool = False) -> Tensor:
    """Return the power `alpha` of the shifted matrices (B, d, d), or their logarithm for None.

    `alpha` must be in (0, 1]. `fused` selects the Triton kernels, which need fp32 matrices.
    """
    d = matrices.shape[-1]
    weights = _weights(alpha, matrices, eps)
    shift = shift_of(matrices.detach(), eps)
    # The scale is the trace of A. It is computed from the shift, so that the eigenvalues stay in
    # the fitted range even when the shift is at its floor. f(A) does not depend on the scale, so
    # the scale needs no gradient.
    scale = (shift * (d * (1 + eps) / eps))[:, None]
    needs_gradient = torch.is_grad_enabled() and (matrices.requires_grad or weights.requires_grad)
    if fused and matrices.numel():
        scaled = _fused_ladder(matrices, weights, scale, eps, needs_gradient)
    elif needs_gradient and not torch.jit.is_tracing():  # A trace cannot store an autograd function.
        scaled = _Ladder.apply(matrices, weights, shift, scale, eps)
    else:
        scaled = _ladder(matrices, weights, shift, scale, None)

    # Convert f(A / s) to f(A).
    if alpha is None:
        return scaled + scale.log() * torch.eye(d, dtype=scaled.dtype, device=scaled.device)
    return scaled * scale**alpha
