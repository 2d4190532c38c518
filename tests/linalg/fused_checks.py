"""Checks of the fused solver against fp64. They run on a GPU, and on the CPU under Triton's interpreter.

Triton chooses between the two when it is imported, so the interpreter gets a process of its own:

    TRITON_INTERPRET=1 pytest --noconftest tests/linalg/fused_checks.py
"""

import dataclasses
import os

import pytest
import timm
import torch
from PIL import Image
from skimage import data

import kspd_retrieval as kr
from kspd_retrieval._linalg import fused, tiling, vetting

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
SIZES = [48, 128, *(pytest.param(d, marks=[pytest.mark.slow] * INTERPRETED) for d in (200, 512))]

pytestmark = pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def real_map():
    """ResNet-18's last map of a photograph. A GPU's report may have no network, and takes random weights."""
    torch.manual_seed(0)
    net = timm.create_model("resnet18", pretrained=INTERPRETED, features_only=True, out_indices=[4]).eval()
    with torch.no_grad():
        return net(timm.data.create_transform(224)(Image.fromarray(data.chelsea()))[None])[0]


def results(function, x, parameters):
    """The value, and the gradients at `x` and at the parameters, on the CPU in fp64."""
    x = x.clone().requires_grad_()
    value = function(x)
    outer = torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).to(value)
    return [found.detach().cpu().double() for found in (value, *torch.autograd.grad(value, [x, *parameters], outer))]


def assert_agree(found, exact):
    errors = [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(found, exact, strict=True)]
    assert errors[0] < 3e-4 and all(error < 3e-3 for error in errors[1:]), errors


def check_pool(x, **options):
    ours, exact = kr.KSPDPool(x.shape[1], solver="fused", **options).to(DEVICE), kr.KSPDPool(x.shape[1], **options)
    found = results(ours, x.to(DEVICE), ours.parameters())
    assert_agree(found, results(exact.double(), x.double(), exact.parameters()))
    return ours, found[0]


def load_whole_rows(monkeypatch):
    """Under the interpreter, whose time goes by the number of loads, load a tile's rows at once. A GPU cannot."""

    def tiling_for(d, shared_bytes):
        return dataclasses.replace(tiling.tiling_for(d, shared_bytes), depth=tiling.padded_size(d))

    if INTERPRETED:
        monkeypatch.setattr(fused, "tiling_for", tiling_for)


@pytest.mark.parametrize("d", SIZES)
def test_the_pool_and_its_gradients_at_the_map_theta_and_alpha(real_map, d, monkeypatch):
    if d == 512:  # The size 200 runs the same kernels, with a GPU's loads.
        load_whole_rows(monkeypatch)
    check_pool(real_map[:, :d])


def test_the_logarithm_and_a_batch(real_map):
    check_pool(real_map[:, :256].reshape(2, 128, 7, 7), function="log")


@pytest.mark.parametrize("d", SIZES)
@pytest.mark.parametrize("kind", ["identity", "zero", "rank one"])
def test_degenerate_matrices(kind, d, monkeypatch):
    load_whole_rows(monkeypatch)
    v = torch.randint(1, 16, (d, 1), generator=torch.Generator().manual_seed(0)) / 16  # Exact in fp32.
    K = {"identity": 2 * torch.eye(d), "zero": torch.zeros(d, d), "rank one": v @ v.T}[kind]

    def power(solver, device, dtype):
        alpha = torch.tensor(0.4, device=device, dtype=dtype, requires_grad=True)
        return results(lambda x: kr.matrix_power(x, alpha, solver=solver), K.to(device, dtype), [alpha])

    assert_agree(power("fused", DEVICE, torch.float32), power("eigh", "cpu", torch.float64))


def test_the_tiles_of_a_small_card_and_a_pass_with_no_gradient(real_map, monkeypatch):
    monkeypatch.setattr(fused, "_shared_bytes", lambda device: 99 * 1024)
    pool, value = check_pool(x := real_map[:, :100])
    with torch.inference_mode():
        assert torch.equal(pool(x.to(DEVICE)).cpu().double(), value)


def test_a_matrix_that_is_not_finite_spoils_no_other():
    K = torch.eye(20, device=DEVICE).repeat(3, 1, 1)
    K[1, 2, 3] = torch.nan
    assert kr.matrix_log(K, solver="fused").isfinite().flatten(1).all(1).tolist() == [True, False, True]
    assert kr.matrix_log(K[:0], solver="fused").shape == (0, 20, 20)


def test_the_operators_keep_torch_s_rules():
    first, weights = torch.eye(20, device=DEVICE)[None] / 20, torch.rand(4, device=DEVICE)
    torch.library.opcheck(fused.climb, (first.requires_grad_(), weights.requires_grad_(), True))
    rungs = fused.climb(first, weights, True)[1]
    torch.library.opcheck(fused.descend, (torch.rand_like(first), weights.detach(), rungs))


def test_it_compiles_whole_and_ignores_autocast(real_map):
    pool, x = kr.KSPDPool(24, solver="fused").to(DEVICE), real_map[:, :24].to(DEVICE)
    expected = results(pool, x, pool.parameters())
    with torch.autocast(DEVICE.type, torch.bfloat16):
        compiled = torch.compile(pool, fullgraph=True, backend="aot_eager" if INTERPRETED else "inductor")
        assert_agree(results(compiled, x, pool.parameters()), expected)


def wrong(*arguments):
    value, rungs = fused.climb(*arguments)
    return value * 1.01, rungs


def failing(*arguments):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(("climb", "reason"), [(fused.climb, None), (wrong, "was off by"), (failing, "no compiler")])
def test_it_is_trusted_only_where_it_agrees_and_otherwise_says_why_once(climb, reason, monkeypatch, caplog):
    monkeypatch.setattr("kspd_retrieval._linalg.matmul.climb", climb)
    vetting._has_passed.cache_clear()

    @torch.compile(fullgraph=True, backend="eager")
    def choice(x):
        return x + vetting.is_trusted(x.device, 40)

    torch.compiler.reset()
    with torch.inference_mode(), torch.autocast(DEVICE.type):
        assert choice(torch.zeros((), device=DEVICE)).item() == vetting.is_trusted(DEVICE, 40) == (reason is None)
    vetting._has_passed.cache_clear()
    assert [reason in message for message in caplog.messages if "fused" in message] == [True] * (reason is not None)
