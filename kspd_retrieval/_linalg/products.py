"""Multiplies matrices in full fp32, whatever precision the user has set for the network.

The eigenvalues of a kernel matrix span five orders of magnitude. A product in TF32 or bf16 would
lose the small ones.
"""

from typing import Any

import torch
from torch import Tensor

from .._distributed import cpu_capabilities

# MKL does not use AVX-512 on AMD's processors, so oneDNN is twice as fast there.
# On other processors MKL is faster.
_ONEDNN = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in cpu_capabilities().get("cpu_name", "")
)
# Each faster method is used for matrices with at least this many rows.
_ONEDNN_FROM = 192
_BLOCKED_COPY_FROM = 192
_HALVES_FROM = 384

_TF32_BITS = -(2**13)  # The mask of the sign, the exponent and the ten bits that TF32 keeps.


def _truncated_to_tf32(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & _TF32_BITS).view(torch.float32)


def _in_tf32_parts(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` to fp32's precision, from three products that may each round to TF32."""
    a_high = _truncated_to_tf32(a)
    b_high = _truncated_to_tf32(b)
    return torch.bmm(a_high, b - b_high) + torch.bmm(a - a_high, b_high) + torch.bmm(a_high, b_high)


def _through_onednn(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` by calling oneDNN's linear layer on each pair of matrices."""
    products = []
    for left, right in zip(a, b, strict=True):
        # oneDNN is a thousand times slower on weights with gaps between their rows or columns.
        weight = right.mT if right.is_contiguous() else right.mT.contiguous()
        products.append(torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], ""))
    if len(products) == 1:
        return products[0][None]  # `stack` would copy it.
    return torch.stack(products)


def _product(a: Tensor, b: Tensor) -> Tensor:
    # torch's precision settings apply to all threads, so this works around them and changes none.
    backends: Any = torch.backends
    with torch.autocast(a.device.type, enabled=False):
        if a.dtype != torch.float32:
            return torch.bmm(a, b)
        if a.is_cuda and backends.cuda.matmul.fp32_precision == "tf32":
            return _in_tf32_parts(a, b)
        if a.is_cpu and backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16"):
            return torch.bmm(a.double(), b.double()).float()
        if _ONEDNN and a.is_cpu and a.shape[1] >= _ONEDNN_FROM and len(a):
            return _through_onednn(a, b)
        return torch.bmm(a, b)


# torch.compile cannot see into a custom operator. Otherwise it would apply the user's precision.
_opaque_product = torch.library.custom_op("kspd::product", _product, mutates_args=())
# The fake result is not computed with `bmm`, whose dtype would follow autocast.
_opaque_product.register_fake(lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]))


def is_captured() -> bool:
    """Return whether torch.compile, torch.export or torch.jit.trace is recording this code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


# Without this decorator, torch 2.9 always reports an export while torch.compile is tracing.
@torch.compiler.assume_constant_result
def is_exported() -> bool:
    """Return whether this code is being recorded for another runtime, which lacks our operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def product(a: Tensor, b: Tensor) -> Tensor:
    """Multiply (B, n, k) by (B, k, m) in full precision.

    Autograd cannot differentiate every path. Call it without gradients, or in an autograd function.
    """
    if is_exported():
        return torch.bmm(a, b)
    if torch.compiler.is_compiling():
        return _opaque_product(a, b)
    return _product(a, b)


def transpose_into(out: Tensor, matrices: Tensor) -> Tensor:
    """Write `matrices.mT` into `out`, and return `out`."""
    if not out.is_cpu or out.shape[1] < _BLOCKED_COPY_FROM:
        return out.copy_(matrices.mT)
    # On the CPU, torch's blocked copy is three times as fast, but is used only for 2-D tensors.
    for target, matrix in zip(out, matrices, strict=True):
        target.copy_(matrix.mT)
    return out


def symmetric_product(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """Write `a @ b.mT`, which must be symmetric, into `out`, and return `out`."""
    if not a.is_cpu or a.shape[1] < _HALVES_FROM:
        return out.copy_(product(a, b.mT))
    # Compute three quarters of the matrix, and copy the lower left one from the upper right.
    half = a.shape[1] // 2
    out[:, :half] = product(a[:, :half], b.mT)
    out[:, half:, half:] = product(a[:, half:], b[:, half:].mT)
    transpose_into(out[:, half:, :half], out[:, :half, half:])
    return out
