"""Computes linear and Gaussian kernel matrices (B, d, d) between the rows of a batch (B, d, n).

The backward pass uses the symmetry of the matrix, so it needs one product where autograd needs two.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .products import is_captured, product
from .threads import over_batch


def _in_slices(function: Callable[..., Tensor], shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
    """Return `function(*inputs)`, of the given shape. The CPU takes the batch in small slices."""
    if is_captured() or not inputs[0].is_cpu:
        return function(*inputs)
    out = inputs[0].new_empty(shape)

    def work(_: Tensor, result: Tensor, *slices: Tensor) -> None:
        result.copy_(function(*slices))

    # `over_batch` reads the matrices' size from its first tensor. This one takes no memory.
    batch, d, _ = shape
    placeholder = out.new_empty(1).expand(batch, d, d)
    over_batch(work, placeholder, out, *inputs)
    return out


def _linear(x: Tensor) -> Tensor:
    return product(x, x.mT)


def _linear_backward(x: Tensor, grad: Tensor) -> Tensor:
    return product(grad + grad.mT, x)


def _gaussian(x: Tensor) -> Tensor:
    """Return `exp(-‖x_i - x_j‖² / 2)`, as `exp(⟨x_i, x_j⟩ - ‖x_i‖² / 2 - ‖x_j‖² / 2)`."""
    exponent = product(x, x.mT)
    half_squares = x.square().sum(-1, keepdim=True) / 2
    return exponent.sub_(half_squares).sub_(half_squares.mT).exp_()


def _gaussian_backward(x: Tensor, grad: Tensor, kernel: Tensor) -> Tensor:
    """Return the gradient of each row x_i, which is `Σ_j weights_ij (x_j - x_i)`."""
    weights = (grad + grad.mT).mul_(kernel)
    return product(weights, x).sub_(weights.sum(-1, keepdim=True) * x)


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gaussian: bool) -> Tensor:
        batch, d, _ = x.shape
        ctx.gaussian = gaussian
        if gaussian:
            kernel = _in_slices(_gaussian, (batch, d, d), x)
            ctx.save_for_backward(x, kernel)
        else:
            kernel = _in_slices(_linear, (batch, d, d), x)
            ctx.save_for_backward(x)
        return kernel

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.gaussian:
            x, kernel = ctx.saved_tensors
            return _in_slices(_gaussian_backward, x.shape, x, grad, kernel), None
        (x,) = ctx.saved_tensors
        return _in_slices(_linear_backward, x.shape, x, grad), None


def _gram(x: Tensor, gaussian: bool) -> Tensor:
    if torch.jit.is_tracing():  # A trace cannot store an autograd function.
        return _gaussian(x) if gaussian else _linear(x)
    return _Gram.apply(x, gaussian)


def gram(x: Tensor) -> Tensor:
    """Return `K_ij = ⟨x_i, x_j⟩` for the rows of `x`, (B, d, n)."""
    return _gram(x, gaussian=False)


def gaussian_gram(x: Tensor, theta: Tensor) -> Tensor:
    """Return `K_ij = exp(-θ‖x_i - x_j‖²)` for the rows of `x`, (B, d, n)."""
    # θ is applied by scaling the rows, so that its gradient needs no pass over K.
    return _gram(x * (2 * theta).sqrt(), gaussian=True)
