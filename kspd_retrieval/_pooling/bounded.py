"""Keeps a learned scalar within its valid range."""

from typing import Any

import torch
from torch import Tensor


class _Clamp(torch.autograd.Function):
    """A clamp from which a parameter can return.

    `torch.clamp` has no gradient outside its range, so a parameter that left the range would stay
    there. This one blocks only the gradients that would move the parameter further out.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: float, high: float) -> Tensor:
        clamped = x.clamp(low, high)
        ctx.save_for_backward(x - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (excess,) = ctx.saved_tensors
        leads_inside = excess * grad >= 0  # An optimizer steps against the gradient.
        return grad * leads_inside, None, None


def bounded(parameter: Tensor, low: float, high: float) -> Tensor:
    """Return a learned scalar, clamped to [low, high] and in at least fp32."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if torch.jit.is_tracing():  # A trace cannot store an autograd function.
        return parameter.to(dtype).clamp(low, high)
    return _Clamp.apply(parameter.to(dtype), low, high)
