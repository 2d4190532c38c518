"""Learned scalars that stay within a valid range."""

from typing import Any

import torch
from torch import Tensor


class _Clamp(torch.autograd.Function):
    """A clamp that passes the gradient which leads back inside, so a parameter cannot stick at a bound."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: float, high: float) -> Tensor:
        clamped = x.clamp(low, high)
        ctx.save_for_backward(x - clamped)
        return clamped

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (excess,) = ctx.saved_tensors
        return grad * (excess * grad >= 0), None, None


def bounded(parameter: Tensor, low: float, high: float) -> Tensor:
    """A learned scalar, held within its valid range and in at least fp32."""
    return _Clamp.apply(parameter.to(torch.promote_types(parameter.dtype, torch.float32)), low, high)
