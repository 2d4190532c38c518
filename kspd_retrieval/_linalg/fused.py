"""The ladder of `matmul.py` as two operators of torch's, which launch the Triton kernels.

They never wait for the device and change no setting, so they work under torch.compile and in a CUDA graph.
"""

import functools
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .tiling import Tiling, padded_size, tiling_for

_BYTES_ON_AN_H100 = 227 * 1024


def is_interpreted() -> bool:
    """Triton then runs its kernels on the CPU, slowly."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _BYTES_ON_AN_H100  # For the interpreter.
    from triton.runtime import driver

    return driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def _on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def _padded(matrices: Tensor, size: int) -> Tensor:
    extra = size - matrices.shape[-1]
    return (torch.nn.functional.pad(matrices, (0, extra, 0, extra)) if extra else matrices).contiguous()


def _room_for_rungs(first: Tensor, count: int) -> Tensor:
    size = padded_size(int(first.shape[-1]))
    return first.new_empty((count, first.shape[0], 2, size, size), dtype=torch.float16)


def _climb_in_steps(first: Tensor, weights: Tensor, rungs: Tensor, tiling: Tiling) -> Tensor:
    """`rungs` has room for all steps, or for two that take turns."""
    from . import kernels

    scaled, out = first * kernels.UNIT.value, first * weights[0]
    rungs[0, :, 0] = scaled
    rungs[0, :, 1] = scaled - rungs[0, :, 0]
    launch, slots = kernels.climb_step[len(first) * tiling.programs,], rungs.unbind()
    for m in range(1, len(weights)):
        below, above = slots[(m - 1) % len(slots)], slots[m % len(slots)]
        launch(below, above, weights, out, m, **tiling.constants, **tiling.options)
    return out.triu() + out.triu(1).mT


@torch.library.custom_op("kspd::climb", mutates_args=())
def climb(first: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    """`Σ weights[m] F_m` for F_0 = `first`, (B, d, d) in fp32, and with `keep` the F_m that its gradient needs."""
    from . import kernels

    batch, d, _ = first.shape
    tiling, rungs = tiling_for(d, _shared_bytes(first.device)), _room_for_rungs(first, len(weights) if keep else 0)
    first, weights = _padded(first, tiling.size), weights.contiguous()
    with _on_device_of(first):
        if tiling.tile is None:
            out, launch = torch.empty_like(first), kernels.climb_whole[batch,]
            launch(first, weights, out, rungs, len(weights), int(keep), **tiling.constants, **tiling.options)
        else:
            out = _climb_in_steps(first, weights, rungs if keep else _room_for_rungs(first, 2), tiling)
    return out[:, :d, :d].contiguous(), rungs


def _descend_in_steps(grad: Tensor, gains: Tensor, rungs: Tensor, inner: Tensor, tiling: Tiling) -> Tensor:
    from . import kernels

    before, after = torch.zeros_like(rungs[0]), torch.empty_like(rungs[0])
    launch = kernels.descend_step[len(grad) * tiling.programs,]
    for m, rung in reversed(list(enumerate(rungs.unbind()))):
        launch(grad, gains, rung, before, after, inner, m, **tiling.constants, **tiling.options)
        before, after = after, before
    return before.sum(1, dtype=torch.float32).div_(kernels.UNIT.value)


@torch.library.custom_op("kspd::descend", mutates_args=())
def descend(grad: Tensor, weights: Tensor, rungs: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient at `climb`'s sum to those at `first` and at `weights`.

    The plain solver's state B can double at each step. The kernels hold `X = B 2^m / (c ‖G‖)` with `c = Σ |w_m| 2^m`,
    which stays within ±1, and so within the range of fp16.
    """
    from . import kernels

    batch, d, _ = grad.shape
    tiling, grad = tiling_for(d, _shared_bytes(grad.device)), grad + grad.mT
    # A bound on the norm that squares nothing, and so cannot underflow.
    norm = torch.linalg.vector_norm(grad, torch.inf, (1, 2), keepdim=True).clamp_min_(1e-35).mul_(d)
    grad = _padded(grad.div_(norm), tiling.size)
    gains = weights * 2.0 ** torch.arange(len(weights), dtype=torch.float32, device=grad.device)
    bound = torch.linalg.vector_norm(gains, 1)
    gains, inner = gains / bound, grad.new_zeros(len(weights), batch, tiling.programs)
    with _on_device_of(grad):
        if tiling.tile is None:
            state, launch = torch.empty_like(grad), kernels.descend_whole[batch,]
            launch(grad, gains, rungs, state, inner, len(weights), **tiling.constants, **tiling.options)
        else:
            state = _descend_in_steps(grad, gains, rungs, inner, tiling)
    norm /= 2  # The sum above doubled the gradient.
    return (state[:, :d, :d] * (norm * bound)).contiguous(), (inner * norm.view(batch, 1)).sum((1, 2))


@climb.register_fake
def _(first: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), _room_for_rungs(first, weights.shape[0] if keep else 0)


@descend.register_fake
def _(grad: Tensor, weights: Tensor, rungs: Tensor) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape), weights.new_empty(weights.shape)


def _keep_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Or torch would fill a gradient for the rungs with zeros.
    ctx.save_for_backward(inputs[1], output[1])


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, Tensor, None]:
    at_first, at_weights = descend(grad, *ctx.saved_tensors)
    return at_first, at_weights, None


climb.register_autograd(_backward, setup_context=_keep_for_backward)
