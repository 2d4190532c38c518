"""Gram matrices between the rows of (B, d, n), with a backward pass of one product in place of two."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .products import is_captured, product
from .threads import over_batch


def _apply(function: Callable[..., Tensor], shape: torch.Size, *inputs: Tensor) -> Tensor:
    """`function` of the inputs, one cache-sized slice at a time on the CPU."""
    if is_captured() or not inputs[0].is_cpu:
        return function(*inputs)
    out = inputs[0].new_empty(shape)
    # A view of the right shape tells over_batch the size of the matrices.
    sizes = out.new_empty(1).expand(shape[0], shape[1], shape[1])
    over_batch(lambda _, result, *slices: result.copy_(function(*slices)), sizes, out, *inputs)
    return out


def _linear(x: Tensor) -> Tensor:
    return product(x, x.mT)


def _linear_backward(x: Tensor, grad: Tensor) -> Tensor:
    return product(grad + grad.mT, x)


def _gaussian(x: Tensor) -> Tensor:
    exponent = product(x, x.mT)
    half = x.square().sum(-1, keepdim=True) / 2
    return exponent.sub_(half).sub_(half.mT).exp_()


def _gaussian_backward(x: Tensor, grad: Tensor, kernel: Tensor) -> Tensor:
    pull = (grad + grad.mT).mul_(kernel)
    return product(pull, x).sub_(pull.sum(-1, keepdim=True) * x)


class _Gram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gaussian: bool) -> Tensor:
        out = _apply(_gaussian if gaussian else _linear, x.shape[:2] + x.shape[1:2], x)
        ctx.gaussian = gaussian
        ctx.save_for_backward(x, *([out] if gaussian else []))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, *kernel = ctx.saved_tensors
        return _apply(_gaussian_backward if ctx.gaussian else _linear_backward, x.shape, x, grad, *kernel), None


def gram(x: Tensor) -> Tensor:
    """`K_ij = ⟨x_i, x_j⟩`."""
    return _Gram.apply(x, False)


def gaussian_gram(x: Tensor, theta: Tensor) -> Tensor:
    """`K_ij = exp(-θ‖x_i - x_j‖²)`. θ scales the rows, so its gradient costs no pass over K."""
    return _Gram.apply(x * (2 * theta).sqrt(), True)
