"""Decides whether the solver "fused" may be used on a device, by comparing it with "matmul"."""

import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .._console import warn_once
from .fused import is_interpreted
from .matmul import by_matmul

_EPS = 1e-3
_VALUE_TOLERANCE = 5e-4
_GRADIENT_TOLERANCE = 5e-3


def why_unsupported(device: torch.device) -> str | None:
    """Return why the Triton kernels cannot run on the device, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if is_interpreted():
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of the Ampere generation or newer"
    return None


def _value_and_gradients(K: Tensor, outer: Tensor, fused: bool) -> list[Tensor]:
    """Return a power of K, and the gradients of a test loss with respect to K and α."""
    K = K.clone().requires_grad_()
    alpha = K.new_full((), 0.4, requires_grad=True)
    value = by_matmul(K, alpha, _EPS, fused)
    # The second term keeps α's gradient from being a small difference of large numbers.
    loss = (value * outer).sum() + value.square().sum()
    return [value.detach(), *torch.autograd.grad(loss, [K, alpha])]


def _why_it_disagrees(device: torch.device, d: int) -> str | None:
    """Compare the solvers on two kernel matrices like a pool's. Return None if they agree."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.rand(2, d, max(2, d // 4), generator=generator, dtype=torch.float64)
    rows = torch.nn.functional.normalize(rows**4, dim=2)
    K = (0.2 * (rows @ rows.mT - 1)).exp().float().to(device)
    outer = torch.randn(K.shape, generator=generator, dtype=torch.float32).to(device)
    try:
        fused_results = _value_and_gradients(K, outer, fused=True)
    except Exception as error:
        # Triton needs a C compiler and the driver's library, and it can fail in many ways.
        return f"its kernels did not run ({type(error).__name__}: {str(error).strip()[:200]})"
    plain_results = _value_and_gradients(K, outer, fused=False)

    tolerances = _VALUE_TOLERANCE, _GRADIENT_TOLERANCE, _GRADIENT_TOLERANCE
    for fused, plain, tolerance in zip(fused_results, plain_results, tolerances, strict=True):
        relative_error = ((fused - plain).norm() / plain.norm()).item()
        if not relative_error <= tolerance:  # Written this way so that NaN fails too.
            return f"its result was off by {relative_error:.0e} in a check against the plain solver"
    return None


@functools.cache
def _has_passed(device: torch.device, d: int) -> bool:
    reason = why_unsupported(device)
    if reason is None:
        # A new thread has none of the caller's modes: no autocast, inference mode or tracer.
        with ThreadPoolExecutor(1) as thread:
            reason = thread.submit(_why_it_disagrees, device, d).result()
    if reason is not None:
        warn_once(
            f"The fused solver is not used on {device}: {reason}. "
            'The solver "matmul" computes the same result, more slowly.'
        )
    return reason is None


@torch.compiler.assume_constant_result
def is_trusted(device: torch.device, d: int) -> bool:
    """Return whether the fused solver may be used for d x d matrices on the device.

    The first call for each device and size runs the comparison, and so waits for the device.
    """
    return _has_passed(device, d)
