"""`f(K)` from matrix products alone: no decomposition, no host synchronisation, nothing that ONNX lacks.

Let `A` be the shifted matrix and `s` its trace. The eigenvalues `t` of `A / s` lie in about [eps/d, 1], and

    F_0 = A / s,    F_(m+1) = 2 F_m - F_m²        has the eigenvalues 1 - (1 - t)^(2^m),

a ladder of smooth steps, one in each octave of `t`. A weighted sum of them fits `t^α` or `log t` closely:

    f(A / s) ≈ w·I + Σ_m w_m F_m

The weights are a least-squares fit, which is linear in its target. Writing `t^α` as a Taylor series around
α = 1/2 makes them a polynomial in α whose coefficients depend on d and eps alone. Those are fitted once in
fp64; the device evaluates the polynomial in its own precision, and autograd differentiates it.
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
from .products import is_captured, product
from .shift import add_shift_gradient, shift_of

MIN_EPS = 1e-5  # Below it, rounding can make an eigenvalue negative, and the ladder diverges on that.
_TAYLOR_TERMS = 48


@functools.cache
def _fit(d: int, eps: float) -> list[list[float]]:
    """Weights of (I, F_0, F_1, ...): a row for each Taylor term of the power, then one for the logarithm."""
    with _disable_current_modes(), torch.device("cpu"):  # Real arithmetic, even while a model is exported.
        lowest = eps / (1 + eps) / d
        t = torch.logspace(math.log10(lowest / 2), 0, 600, dtype=torch.float64)[:, None]
        doublings = 2.0 ** torch.arange(math.ceil(-math.log2(lowest)) + 3, dtype=torch.float64)
        basis = torch.cat([torch.ones_like(t), -(doublings * (-t).log1p()).expm1()], 1)
        k = torch.arange(_TAYLOR_TERMS, dtype=torch.float64)
        targets = torch.cat([t.sqrt() * t.log() ** k / (k + 1).lgamma().exp(), t.log()], 1)
        emphasis = t**-0.25
        return (torch.linalg.pinv(basis * emphasis) @ (targets * emphasis)).T.tolist()


@torch.compiler.assume_constant_result
def _coefficients(d: int, eps: float) -> list[list[float]]:
    return _fit(d, eps)  # Dynamo looks through functools.cache, but not through this.


@functools.cache
def _kept_table(d: int, eps: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copying it to a GPU for each call would wait for the device, and rule out a CUDA graph."""
    with torch.inference_mode(False):
        return torch.tensor(_fit(d, eps), dtype=dtype, device=device)


def _weights(alpha: Tensor | None, like: Tensor, eps: float) -> Tensor:
    if is_captured() or type(like) is not Tensor:  # What a tracer makes must not be kept.
        table = _coefficients(guard_scalar(int(like.shape[-1])), guard_scalar(eps))
        coefficients = torch.tensor(table, dtype=like.dtype, device=like.device)
    else:
        coefficients = _kept_table(like.shape[-1], eps, like.dtype, like.device)
    if alpha is None:
        return coefficients[-1]
    terms = (alpha - 0.5) ** torch.arange(_TAYLOR_TERMS, dtype=like.dtype, device=like.device)
    weights = (terms[:, None] * coefficients[:-1]).sum(0)
    # Raising an error for an α out of range would need a synchronisation.
    return torch.where((alpha > 0) & (alpha <= 1), weights, torch.nan)


def _ladder(matrices: Tensor, weights: Tensor, shift: Tensor, scale: Tensor, kept: list[Tensor] | None) -> Tensor:
    """`w·I + Σ w_m F_m`, with every F_m appended to `kept`."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    step = ((matrices + matrices.mT) / 2 + shift[:, None] * identity) / scale
    out = weights[0] * identity + weights[1] * step
    for m in range(2, weights.shape[0]):
        if kept is not None:
            kept.append(step)
        step = torch.lerp(product(step, step), step, 2.0)  # 2F - F², in one pass
        out.addcmul_(weights[m], step)
    if kept is not None:
        kept.append(step)
    return out


class _Ladder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrices: Tensor, weights: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor:
        steps: list[Tensor] = []
        out = _ladder(matrices, weights, shift, scale, steps)
        ctx.eps = eps
        ctx.save_for_backward(weights, shift, scale, *steps)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        weights, shift, scale, *steps = ctx.saved_tensors
        grad = (grad + grad.mT) / 2
        back = weights[-1] * grad
        for m in reversed(range(len(steps) - 1)):
            half = back - product(steps[m], back.mT)  # B ← 2B - F B - (F B)ᵀ + w_m G
            back = (half + half.mT).addcmul_(weights[m + 1], grad)
        back = back / scale
        add_shift_gradient(back, shift, ctx.eps)
        at_weights = None
        if ctx.needs_input_grad[1]:
            at_identity = grad.diagonal(dim1=1, dim2=2).sum()
            at_weights = torch.stack([at_identity, *((grad * step).sum() for step in steps)])
        return back, at_weights, None, None, None


def _fused_ladder(matrices: Tensor, weights: Tensor, scale: Tensor, eps: float, keep: bool) -> Tensor:
    """`_ladder` through the Triton kernels. Autograd takes care of the shift and of the identity's weight."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    first = torch.addcmul(matrices + matrices.mT, shift_of(matrices, eps)[:, None], identity, value=2) / (2 * scale)
    return torch.addcmul(climb(first, weights[1:], keep)[0], weights[0], identity)


def by_matmul(matrices: Tensor, alpha: Tensor | None, eps: float, fused: bool = False) -> Tensor:
    """The power `alpha` in (0, 1] of (B, d, d), or the logarithm if it is None. `fused` needs fp32."""
    d = matrices.shape[-1]
    weights = _weights(alpha, matrices, eps)
    shift = shift_of(matrices.detach(), eps)
    # The trace, written through the shift so that the floor keeps the spectrum in the fitted range.
    # f(A) does not depend on the scale, so it needs no gradient.
    scale = (shift * (d * (1 + eps) / eps))[:, None]
    needs_gradient = torch.is_grad_enabled() and (matrices.requires_grad or weights.requires_grad)
    if fused and matrices.numel():
        scaled = _fused_ladder(matrices, weights, scale, eps, needs_gradient)
    elif needs_gradient:
        scaled = _Ladder.apply(matrices, weights, shift, scale, eps)
    else:
        scaled = _ladder(matrices, weights, shift, scale, None)
    if alpha is None:
        return scaled + scale.log() * torch.eye(d, dtype=scaled.dtype, device=scaled.device)
    return scaled * scale**alpha
