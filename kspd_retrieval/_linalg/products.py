"""Matrix products in full fp32, whatever the user has set for the rest of the network.

A kernel matrix has eigenvalues five orders of magnitude apart. TF32 and bf16 products lose the small ones.
"""

from typing import Any

import torch
from torch import Tensor

from .._distributed import cpu_capabilities

# MKL leaves AVX-512 unused on AMD's processors, where oneDNN is twice as fast. Elsewhere MKL is faster.
_ONEDNN = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in cpu_capabilities().get("cpu_name", "")
)
_ONEDNN_FROM = 192
_BLOCKED_COPY_FROM = 192
_HALVES_FROM = 384

_TF32_BITS = -(2**13)  # The mask of the sign, the exponent and the ten bits that TF32 keeps.


def _in_tf32_parts(a: Tensor, b: Tensor) -> Tensor:
    """Three products that may each round their operands to TF32, and together have fp32's precision."""
    a_high, b_high = ((x.view(torch.int32) & _TF32_BITS).view(torch.float32) for x in (a, b))
    return torch.bmm(a_high, b - b_high) + torch.bmm(a - a_high, b_high) + torch.bmm(a_high, b_high)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """torch's settings hold for all threads, so they are stepped around, and never changed."""
    backends: Any = torch.backends
    with torch.autocast(a.device.type, enabled=False):
        if a.dtype != torch.float32:
            return torch.bmm(a, b)
        if a.is_cuda and backends.cuda.matmul.fp32_precision == "tf32":
            return _in_tf32_parts(a, b)
        if a.is_cpu and backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16"):
            return torch.bmm(a.double(), b.double()).float()
        if not (_ONEDNN and a.is_cpu and a.shape[1] >= _ONEDNN_FROM and len(a)):
            return torch.bmm(a, b)
        linear = torch.ops.mkldnn._linear_pointwise
        # On weights with gaps between their rows or columns, oneDNN is a thousand times slower.
        weights = (y.mT if y.is_contiguous() else y.mT.contiguous() for y in b)
        products = [linear(x, weight, None, "none", [], "") for x, weight in zip(a, weights, strict=True)]
        return products[0][None] if len(products) == 1 else torch.stack(products)


# Opaque to torch.compile, which would otherwise lower the product under the user's precision.
_opaque_product = torch.library.custom_op("kspd::product", _product, mutates_args=())
_opaque_product.register_fake(lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]))  # `bmm` would follow autocast.


def is_captured() -> bool:
    """Whether the code is being turned into a graph, by torch.compile, torch.export or the tracer."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


@torch.compiler.assume_constant_result  # Asked from within torch.compile, torch 2.9 always says that it exports.
def is_exported() -> bool:
    """Whether the graph is for another runtime, which lacks our operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def product(a: Tensor, b: Tensor) -> Tensor:
    """(B, n, k) times (B, k, m). For use inside an autograd function: it has no gradient of its own."""
    if is_exported():
        return torch.bmm(a, b)
    return _opaque_product(a, b) if torch.compiler.is_compiling() else _product(a, b)


def transpose_into(out: Tensor, matrices: Tensor) -> Tensor:
    """`out[:] = matrices.mT`. On the CPU, torch's blocked copy is thrice as fast, but only a 2-D tensor gets it."""
    if not out.is_cpu or out.shape[1] < _BLOCKED_COPY_FROM:
        return out.copy_(matrices.mT)
    for target, matrix in zip(out, matrices, strict=True):
        target.copy_(matrix.mT)
    return out


def symmetric_product(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """`out[:] = a @ b.mT`, which is known to be symmetric. On the CPU a large one's lower left quarter is copied."""
    if not a.is_cpu or a.shape[1] < _HALVES_FROM:
        return out.copy_(product(a, b.mT))
    half = a.shape[1] // 2
    out[:, :half] = product(a[:, :half], b.mT)
    out[:, half:, half:] = product(a[:, half:], b[:, half:].mT)
    transpose_into(out[:, half:, :half], out[:, :half, half:])
    return out
