"""The public matrix functions: their checks, and the choice of solver."""

import math

import torch
from torch import Tensor

from .._errors import KSPDError, require_choice
from .eigh import by_eigh
from .matmul import MIN_EPS, by_matmul
from .products import is_captured

SOLVERS = ("auto", "eigh", "matmul")


def matrix_power(K: Tensor, alpha: float | Tensor, eps: float = 1e-3, solver: str = "auto") -> Tensor:
    """`(K + eps · mean(diag(K)) · I)^alpha`, with exact gradients on tied and zero eigenvalues.

    Args:
        K: (..., d, d), symmetric positive semi-definite. A matrix that is not finite gives NaN.
        alpha: A float, or a tensor of one element, which gets a gradient.
        eps: The shift, relative to the mean eigenvalue.
        solver: "eigh" decomposes. "matmul" uses products alone and needs alpha in (0, 1]; a tensor outside
            that range gives NaN. "auto" takes "matmul" on CUDA and MPS, and when compiling or exporting.

    Returns:
        (..., d, d). Half-precision input is computed and returned in fp32.
    """
    if isinstance(alpha, Tensor) and alpha.numel() != 1:
        raise KSPDError(f"alpha must be one number, but has the shape {tuple(alpha.shape)}.")
    return _matrix_function(K, alpha, eps, solver)


def matrix_log(K: Tensor, eps: float = 1e-3, solver: str = "auto") -> Tensor:
    """`log(K + eps · mean(diag(K)) · I)`. The arguments are those of `matrix_power`."""
    return _matrix_function(K, None, eps, solver)


def _matrix_function(K: Tensor, alpha: float | Tensor | None, eps: float, solver: str) -> Tensor:
    require_choice("solver", solver, SOLVERS)
    if K.ndim < 2 or K.shape[-1] != K.shape[-2] or K.shape[-1] == 0 or not K.is_floating_point():
        raise KSPDError(f"K must be real square matrices (..., d, d), not {K.dtype} {tuple(K.shape)}.")
    if not 0 <= eps < math.inf:
        raise KSPDError(f"eps must be finite and at least 0, not {eps}.")

    in_range = eps >= MIN_EPS and (alpha is None or isinstance(alpha, Tensor) or 0 < alpha <= 1)
    if solver == "matmul" and not in_range:
        raise KSPDError(f'The "matmul" solver needs alpha in (0, 1] and eps of at least {MIN_EPS}. Use solver="eigh".')
    if solver == "auto":
        # Someone who pays for fp64 wants more digits than the fit of "matmul" has.
        on_gpu = K.device.type in ("cuda", "mps") and K.dtype != torch.float64
        solver = "matmul" if in_range and (on_gpu or is_captured()) else "eigh"

    dtype = torch.promote_types(K.dtype, torch.float32)
    with torch.autocast(K.device.type, enabled=False):
        matrices = K.to(dtype).reshape(-1, *K.shape[-2:])
        if isinstance(alpha, Tensor):
            alpha = alpha.to(K.device, dtype, non_blocking=True).reshape(())
        elif alpha is not None:
            alpha = matrices.new_full((), alpha)
        return (by_matmul if solver == "matmul" else by_eigh)(matrices, alpha, eps).view(K.shape)
