"""The public matrix functions: their checks, and the choice of solver."""

import math

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._errors import KSPDError, require_choice
from .eigh import by_eigh
from .matmul import MIN_EPS, by_matmul
from .products import is_captured, is_exported
from .vetting import is_trusted, why_unsupported

SOLVERS = ("auto", "eigh", "matmul", "fused")


def matrix_power(K: Tensor, alpha: float | Tensor, eps: float = 1e-3, solver: str = "auto") -> Tensor:
    """`(K + eps · mean(diag(K)) · I)^alpha`, with exact gradients on tied and zero eigenvalues.

    Args:
        K: (..., d, d), symmetric positive semi-definite. A matrix that is not finite gives NaN.
        alpha: A float, or a tensor of one element, which gets a gradient.
        eps: The shift, relative to the mean eigenvalue.
        solver: "eigh" decomposes. "matmul" uses products alone and needs alpha in (0, 1]; a tensor outside
            that range gives NaN. "fused" is "matmul" as Triton kernels, for NVIDIA GPUs. "auto" takes "fused" where
            it passes a check, "matmul" on other GPUs and when compiling or exporting, and otherwise "eigh".

    Returns:
        (..., d, d). Half-precision input is computed and returned in fp32.
    """
    if isinstance(alpha, Tensor) and alpha.numel() != 1:
        raise KSPDError(f"alpha must be one number, but has the shape {tuple(alpha.shape)}.")
    return _matrix_function(K, alpha, eps, solver)


def matrix_log(K: Tensor, eps: float = 1e-3, solver: str = "auto") -> Tensor:
    """`log(K + eps · mean(diag(K)) · I)`. The arguments are those of `matrix_power`."""
    return _matrix_function(K, None, eps, solver)


def _best_solver(K: Tensor) -> str:
    if K.dtype == torch.float64:  # Someone who pays for fp64 wants more digits than the fit of "matmul" has.
        return "matmul" if is_captured() else "eigh"
    if K.is_cuda and not is_exported() and is_trusted(K.device, guard_scalar(int(K.shape[-1]))):
        return "fused"
    return "matmul" if K.device.type in ("cuda", "mps") or is_captured() else "eigh"


@torch.compiler.assume_constant_result
def _why_not_fused(device: torch.device, dtype: torch.dtype) -> str | None:
    return "it does not compute in fp64" if dtype == torch.float64 else why_unsupported(device)


def _matrix_function(K: Tensor, alpha: float | Tensor | None, eps: float, solver: str) -> Tensor:
    require_choice("solver", solver, SOLVERS)
    if K.ndim < 2 or K.shape[-1] != K.shape[-2] or K.shape[-1] == 0 or not K.is_floating_point():
        raise KSPDError(f"K must be real square matrices (..., d, d), not {K.dtype} {tuple(K.shape)}.")
    if not 0 <= eps < math.inf:
        raise KSPDError(f"eps must be finite and at least 0, not {eps}.")

    in_range = eps >= MIN_EPS and (alpha is None or isinstance(alpha, Tensor) or 0 < alpha <= 1)
    if solver == "auto":
        solver = _best_solver(K) if in_range else "eigh"
    elif solver != "eigh" and not in_range:
        raise KSPDError(
            f'The "{solver}" solver needs alpha in (0, 1] and eps of at least {MIN_EPS}. Use solver="eigh".'
        )
    elif solver == "fused" and (reason := _why_not_fused(K.device, K.dtype)):
        raise KSPDError(f'The "fused" solver cannot be used: {reason}. Use solver="auto".')

    dtype = torch.promote_types(K.dtype, torch.float32)
    with torch.autocast(K.device.type, enabled=False):
        matrices = K.to(dtype).reshape(-1, *K.shape[-2:])
        if isinstance(alpha, Tensor):
            alpha = alpha.to(K.device, dtype, non_blocking=K.is_cuda).reshape(())
        elif alpha is not None:
            alpha = matrices.new_full((), alpha)
        if solver == "eigh":
            return by_eigh(matrices, alpha, eps).view(K.shape)
        return by_matmul(matrices, alpha, eps, fused=solver == "fused").view(K.shape)
