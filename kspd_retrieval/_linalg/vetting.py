"""Whether the fused solver may be used on a device. It must first agree with the plain one there."""

import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .._console import warn_once
from .fused import is_interpreted
from .matmul import by_matmul

_EPS = 1e-3
_VALUE_TOLERANCE, _GRADIENT_TOLERANCE = 5e-4, 5e-3


def why_unsupported(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if is_interpreted():
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU"
    return None if torch.cuda.get_device_capability(device) >= (8, 0) else "it needs a GPU of Ampere's age or newer"


def _both_passes(K: Tensor, outer: Tensor, fused: bool) -> list[Tensor]:
    K, alpha = K.clone().requires_grad_(), K.new_full((), 0.4, requires_grad=True)
    value = by_matmul(K, alpha, _EPS, fused)
    # In the second term every eigenvalue pulls α the same way, so that its gradient is not a difference of large ones.
    return [value.detach(), *torch.autograd.grad((value * outer).sum() + value.square().sum(), [K, alpha])]


def _why_it_disagrees(device: torch.device, d: int) -> str | None:
    """On two singular kernel matrices, as a pool makes them."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.rand(2, d, max(2, d // 4), generator=generator, dtype=torch.float64)
    rows = torch.nn.functional.normalize(rows**4, dim=2)
    K = (0.2 * (rows @ rows.mT - 1)).exp().float().to(device)
    outer = torch.randn(K.shape, generator=generator, dtype=torch.float32).to(device)
    try:
        found = _both_passes(K, outer, fused=True)
    except Exception as error:  # Triton needs a C compiler and the driver's library, and fails in many ways.
        return f"its kernels did not run ({type(error).__name__}: {str(error).strip()[:200]})"
    tolerances = _VALUE_TOLERANCE, _GRADIENT_TOLERANCE, _GRADIENT_TOLERANCE
    for ours, plain, tolerance in zip(found, _both_passes(K, outer, fused=False), tolerances, strict=True):
        if not (error_size := ((ours - plain).norm() / plain.norm()).item()) <= tolerance:
            return f"its result was off by {error_size:.0e} in a check against the plain solver"
    return None


@functools.cache
def _has_passed(device: torch.device, d: int) -> bool:
    # A thread of its own has none of the caller's modes: no autocast, no inference mode, and no tracer.
    with ThreadPoolExecutor(1) as thread:
        reason = why_unsupported(device) or thread.submit(_why_it_disagrees, device, d).result()
    if reason:
        warn_once(f'The fused solver is not used on {device}: {reason}. "matmul" gives the same result, more slowly.')
    return reason is None


@torch.compiler.assume_constant_result
def is_trusted(device: torch.device, d: int) -> bool:
    """For matrices of d x d. The first call for each device and size makes the check, and waits for the device."""
    return _has_passed(device, d)
