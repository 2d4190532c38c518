"""The solver "fused": computes the ladder of `matmul.py` by launching Triton kernels.

It defines two torch operators. `climb` is the forward pass, which computes the ladder's rungs F_m
from the first to the last. `descend` is the backward pass, which visits them in reverse. Neither
waits for the device or changes a setting, so both work under torch.compile and in a CUDA graph.

`kernels` is imported only inside functions, because Triton may not be installed.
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
    """Return whether Triton is set to interpret its kernels, which it does slowly on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _shared_bytes(device: torch.device) -> int:
    """Return how much shared memory one program may use on the device."""
    if device.type != "cuda":
        return _BYTES_ON_AN_H100  # The interpreter imitates this card.
    from triton.runtime import driver

    return driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def _on_device_of(x: Tensor) -> AbstractContextManager[Any]:
    """Make the device of `x` current, because Triton launches there whatever its arguments are."""
    return torch.cuda.device(x.device) if x.is_cuda else nullcontext()


def _padded(matrices: Tensor, size: int) -> Tensor:
    extra = size - matrices.shape[-1]
    if extra:
        matrices = torch.nn.functional.pad(matrices, (0, extra, 0, extra))
    return matrices.contiguous()


def _empty_rungs(first: Tensor, count: int) -> Tensor:
    """Allocate `count` rungs, each as a pair of fp16 halves: (count, B, 2, size, size)."""
    size = padded_size(int(first.shape[-1]))
    return first.new_empty((count, first.shape[0], 2, size, size), dtype=torch.float16)


def _climb_in_steps(first: Tensor, weights: Tensor, rungs: Tensor, tiling: Tiling) -> Tensor:
    """Climb with one launch for each rung. `rungs` has room for all, or for two that alternate."""
    from . import kernels

    scaled = first * kernels.UNIT.value
    out = first * weights[0]
    rungs[0, :, 0] = scaled  # The high half, rounded to fp16.
    rungs[0, :, 1] = scaled - rungs[0, :, 0]  # The low half, which is what the rounding lost.
    launch = kernels.climb_step[len(first) * tiling.programs,]
    slots = rungs.unbind()
    for m in range(1, len(weights)):
        below = slots[(m - 1) % len(slots)]
        above = slots[m % len(slots)]
        launch(below, above, weights, out, m, **tiling.constants, **tiling.options)
    return out.triu() + out.triu(1).mT  # The kernel adds only to the upper tiles.


@torch.library.custom_op("kspd::climb", mutates_args=())
def climb(first: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    """Compute `Σ weights[m] F_m`.

    Args:
        first: F_0, (B, d, d) in fp32.
        weights: One for each rung.
        keep: Whether to keep the rungs, which the backward pass needs.

    Returns:
        The sum (B, d, d), and the rungs, which are empty unless `keep` is set.
    """
    from . import kernels

    batch, d, _ = first.shape
    steps = len(weights)
    tiling = tiling_for(d, _shared_bytes(first.device))
    rungs = _empty_rungs(first, steps if keep else 0)
    first = _padded(first, tiling.size)
    weights = weights.contiguous()
    with _on_device_of(first):
        if tiling.tile is None:
            out = torch.empty_like(first)
            launch = kernels.climb_whole[batch,]
            launch(first, weights, out, rungs, steps, int(keep), **tiling.constants, **tiling.options)
        else:
            slots = rungs if keep else _empty_rungs(first, 2)
            out = _climb_in_steps(first, weights, slots, tiling)
    return out[:, :d, :d].contiguous(), rungs


def _descend_in_steps(grad: Tensor, gains: Tensor, rungs: Tensor, inner: Tensor, tiling: Tiling) -> Tensor:
    """Descend with one launch for each rung, and return the final state in fp32."""
    from . import kernels

    before = torch.zeros_like(rungs[0])
    after = torch.empty_like(rungs[0])
    launch = kernels.descend_step[len(grad) * tiling.programs,]
    for m, rung in reversed(list(enumerate(rungs.unbind()))):
        launch(grad, gains, rung, before, after, inner, m, **tiling.constants, **tiling.options)
        before, after = after, before
    return before.sum(1, dtype=torch.float32).div_(kernels.UNIT.value)


@torch.library.custom_op("kspd::descend", mutates_args=())
def descend(grad: Tensor, weights: Tensor, rungs: Tensor) -> tuple[Tensor, Tensor]:
    """From the gradient G of `climb`'s sum, return the gradients of `first` and of `weights`.

    The state B in the backward pass of `matmul.py` can double at each step, and would overflow in
    fp16. So the kernels keep `X = B 2^m / (c ‖G‖)` with `c = Σ |w_m| 2^m`, which stays within ±1.
    """
    from . import kernels

    batch, d, _ = grad.shape
    steps = len(weights)
    tiling = tiling_for(d, _shared_bytes(grad.device))
    grad = grad + grad.mT
    # d times the largest entry bounds the norm. It squares nothing, so it cannot underflow.
    norm = torch.linalg.vector_norm(grad, torch.inf, (1, 2), keepdim=True).clamp_min_(1e-35).mul_(d)
    grad = _padded(grad.div_(norm), tiling.size)
    gains = weights * 2.0 ** torch.arange(steps, dtype=torch.float32, device=grad.device)
    total_gain = torch.linalg.vector_norm(gains, 1)  # c
    gains = gains / total_gain
    inner = grad.new_zeros(steps, batch, tiling.programs)  # Each program's part of ⟨G, F_m⟩.
    with _on_device_of(grad):
        if tiling.tile is None:
            state = torch.empty_like(grad)
            launch = kernels.descend_whole[batch,]
            launch(grad, gains, rungs, state, inner, steps, **tiling.constants, **tiling.options)
        else:
            state = _descend_in_steps(grad, gains, rungs, inner, tiling)
    norm /= 2  # Adding the transpose above doubled the gradient.
    first_grad = (state[:, :d, :d] * (norm * total_gain)).contiguous()
    weights_grad = (inner * norm.view(batch, 1)).sum((1, 2))
    return first_grad, weights_grad


@climb.register_fake
def _(first: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), _empty_rungs(first, weights.shape[0] if keep else 0)


@descend.register_fake
def _(grad: Tensor, weights: Tensor, rungs: Tensor) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape), weights.new_empty(weights.shape)


def _keep_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: tuple[Tensor, Tensor]) -> None:
    _, weights, _ = inputs
    _, rungs = output
    ctx.mark_non_differentiable(rungs)
    ctx.set_materialize_grads(False)  # Otherwise torch allocates a zero gradient for the rungs.
    ctx.save_for_backward(weights, rungs)


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, Tensor, None]:
    weights, rungs = ctx.saved_tensors
    first_grad, weights_grad = descend(grad, weights, rungs)
    return first_grad, weights_grad, None


climb.register_autograd(_backward, setup_context=_keep_for_backward)
