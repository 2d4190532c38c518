"""The pools on a GPU. `make gpu-report` runs all of this folder."""

import copy

import pytest
import timm
import torch

import kspd_retrieval as kr
from kspd_retrieval._linalg.vetting import is_trusted

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def output_and_gradient(pool, x):
    x = x.clone().requires_grad_()
    out = pool(x)
    weights = torch.arange(out.shape[1], device=x.device).sin().to(out).expand_as(out)
    return out.detach(), torch.autograd.grad(out, x, weights)[0]


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("function", ["power", "log"])
def test_cuda_agrees_with_fp64_on_the_cpu(function, tf32, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if tf32 else "ieee")
    x = torch.randn(4, 512, 14, 14, generator=torch.Generator().manual_seed(0)).relu()
    exact = output_and_gradient(kr.KSPDPool(512, function=function).double(), x.double())
    found = output_and_gradient(kr.KSPDPool(512, function=function).cuda(), x.cuda())
    for ours, theirs, limit in zip(found, exact, (1e-3, 1e-2), strict=True):
        assert (ours.cpu() - theirs).norm() / theirs.norm() < limit


def test_the_pool_never_waits_for_the_device():
    pool, x = kr.KSPDPool(128).cuda(), torch.rand(4, 128, 7, 7, device="cuda")
    output_and_gradient(pool, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _ = output_and_gradient(pool, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()


@pytest.mark.parametrize("d", [128, 256])
def test_auto_takes_the_fused_solver_and_it_replays_in_a_cuda_graph(d):
    if torch.cuda.get_device_capability() >= (8, 0):
        assert is_trusted(torch.device("cuda", 0), d)
    pool, x = kr.KSPDPool(d).cuda(), torch.rand(4, d, 7, 7, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(pool), (torch.rand_like(x).requires_grad_(),))
    torch.testing.assert_close(output_and_gradient(graphed, x), output_and_gradient(pool, x))


def test_the_pool_compiles_whole():
    pool, x = kr.KSPDPool(64).cuda(), torch.rand(4, 64, 7, 7, device="cuda")
    compiled = torch.compile(pool, fullgraph=True)
    torch.testing.assert_close(output_and_gradient(compiled, x), output_and_gradient(pool, x), atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("pool", kr.list_pools())
def test_every_pool_takes_a_step_under_autocast(pool, dtype):
    backbone = "test_vit" if pool == "cls" else "resnet18"
    model = timm.create_model("kspd_net", backbone=backbone, pool=pool, num_classes=4).cuda()
    with torch.autocast("cuda", dtype):
        logits = model(torch.randn(4, 3, 96, 96, device="cuda"))
    torch.nn.functional.cross_entropy(logits, torch.arange(4, device="cuda")).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
