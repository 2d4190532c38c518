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
    """Raise symmetric matrices to a power: `(K + eps · mean(diag(K)) · I)^alpha`.

    The gradients are finite and correct even where eigenvalues are equal or zero.

    Args:
        K: Symmetric positive semi-definite matrices, (..., d, d). A matrix that is not finite
            gives NaN.
        alpha: The power: a float, or a tensor of one element, which then gets a gradient.
        eps: What is added to the diagonal, relative to the mean eigenvalue.
        solver: "eigh" uses an eigendecomposition. "matmul" uses only matrix products, and needs
            `alpha` in (0, 1]; a tensor outside that range gives NaN. "fused" is "matmul" as
            Triton kernels, for NVIDIA GPUs. "auto" chooses for the device.

    Returns:
        The matrices, (..., d, d). Half-precision input is computed and returned in fp32.

    Raises:
        KSPDError: If `K` is not square, or the chosen solver cannot handle the arguments.

    Example:
        >>> kr.matrix_power(torch.diag(torch.tensor([4.0, 9.0])), 0.5, eps=0).diagonal()
        tensor([2., 3.])
    """
    if isinstance(alpha, Tensor) and alpha.numel() != 1:
        raise KSPDError(f"alpha must be one number, but has the shape {tuple(alpha.shape)}.")
    return _matrix_function(K, alpha, eps, solver)


def matrix_log(K: Tensor, eps: float = 1e-3, solver: str = "auto") -> Tensor:
    """Take the logarithm of symmetric matrices: `log(K + eps · mean(diag(K)) · I)`.

    Args:
        K: Symmetric positive semi-definite matrices, (..., d, d).
        eps: As for `matrix_power`.
        solver: As for `matrix_power`.

    Returns:
        The matrices, (..., d, d).

    Raises:
        KSPDError: As `matrix_power` does.

    Example:
        >>> kr.matrix_log(torch.diag(torch.tensor([1.0, 2.0])), eps=0).diagonal()
        tensor([0.0000, 0.6931])
    """
    return _matrix_function(K, None, eps, solver)


def _best_solver(K: Tensor) -> str:
    if K.dtype == torch.float64:  # "matmul" is an approximation, with fewer digits than fp64 has.
        return "matmul" if is_captured() else "eigh"
    if K.is_cuda and not is_exported() and is_trusted(K.device, guard_scalar(int(K.shape[-1]))):
        return "fused"
    return "matmul" if K.device.type in ("cuda", "mps") or is_captured() else "eigh"


@torch.compiler.assume_constant_result
def _why_not_fused(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "it does not compute in fp64"
    return why_unsupported(device)


def _matrix_function(K: Tensor, alpha: float | Tensor | None, eps: float, solver: str) -> Tensor:
    require_choice("solver", solver, SOLVERS)
    if K.ndim < 2 or K.shape[-1] != K.shape[-2] or K.shape[-1] == 0 or not K.is_floating_point():
        raise KSPDError(f"K must be real square matrices (..., d, d), not {K.dtype} {tuple(K.shape)}.")
    if not 0 <= eps < math.inf:
        raise KSPDError(f"eps must be finite and at least 0, not {eps}.")

    # A tensor's value is not checked here, since reading it would wait for the GPU.
    alpha_in_range = alpha is None or isinstance(alpha, Tensor) or 0 < alpha <= 1
    in_range = eps >= MIN_EPS and alpha_in_range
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
