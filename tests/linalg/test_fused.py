"""The fused solver with no GPU: under Triton's interpreter, and compiled for named architectures."""

import re
import subprocess
import sys

import pytest
import torch

import kspd_retrieval as kr
from kspd_retrieval._linalg import products
from kspd_retrieval._linalg.tiling import tiling_for
from tests.launching import ENVIRONMENT, start

triton = pytest.importorskip("triton")

# What one program may use, from CUDA's table of compute capabilities.
SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227}
MOST_SPILLED_BYTES = 256  # A tiling that does not suit the registers spills kilobytes.
HALVES = {"kept", "below", "above", "rungs", "before", "after"}


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["not slow", "slow"], ids=["small", "large"])
def test_the_kernels_agree_with_fp64_under_the_interpreter(tier, repository, pretrained):
    command = sys.executable, "-m", "pytest", "--noconftest", "-m", tier, "tests/linalg/fused_checks.py"
    # The interpreter's products are small, and BLAS's other threads would only spin.
    process = start(*command, env=ENVIRONMENT | {"TRITON_INTERPRET": "1", "OPENBLAS_NUM_THREADS": "1"}, cwd=repository)
    report, _ = process.communicate(timeout=1500)
    assert process.returncode == 0 and "skipped" not in report, report


@pytest.mark.slow
@pytest.mark.parametrize("d", [48, 128, 512])
@pytest.mark.parametrize("capability", SHARED_KB)
def test_the_kernels_compile_for_tensor_cores_and_fit_shared_memory(capability, d, tmp_path):
    from triton.backends.compiler import GPUTarget

    from kspd_retrieval._linalg import kernels

    limit = SHARED_KB[capability] * 1024
    tiling = tiling_for(d, limit)
    for name in ("climb_step", "descend_step") if tiling.tile else ("climb_whole", "descend_whole"):
        kernel = getattr(kernels, name)
        types = {argument: "*fp16" if argument in HALVES else "*fp32" for argument in kernel.arg_names}
        types |= {argument: "i32" for argument in ("m", "steps", "keep") if argument in types}
        types |= dict.fromkeys(tiling.constants, "constexpr")
        # A launch tells the compiler that torch's pointers are aligned, and only then does it prefetch tiles.
        aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(types.values()) if kind.startswith("*")}
        source = triton.compiler.ASTSource(kernel, types, tiling.constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), tiling.options)
        assert 0 < compiled.metadata.shared <= limit
        assert ("wgmma" if capability == 90 else "mma.sync") in compiled.asm["ptx"]
        (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"])
        assert int(re.search(rb"STACK:(\d+)", usage)[1]) <= MOST_SPILLED_BYTES, (name, usage)


@pytest.mark.parametrize(("dtype", "reason"), [(torch.float32, "NVIDIA GPU"), (torch.float64, "fp64")])
def test_asking_for_it_where_it_cannot_run_is_explained(dtype, reason):
    with pytest.raises(kr.KSPDError, match=reason):
        kr.matrix_power(torch.eye(3, dtype=dtype), 0.5, solver="fused")


def test_products_keep_their_precision_where_each_one_rounds_to_tf32(monkeypatch):
    def rounded(x):
        mantissa, exponent = x.frexp()
        return (mantissa * 2**11).round().ldexp(exponent - 11)

    monkeypatch.setattr(torch, "bmm", lambda a, b: rounded(a) @ rounded(b))
    a, b = torch.randn(2, 3, 40, 40).unbind()
    exact = a.double() @ b.double().mT
    assert (
        (products._in_tf32_parts(a, b.mT) - exact).norm()
        < 1e-6 * exact.norm()
        < (torch.bmm(a, b.mT) - exact).norm() / 100
    )
