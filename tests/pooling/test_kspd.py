import numpy as np
import pytest
import scipy.linalg
import torch

import kspd_retrieval as kr


def reference(x, theta=0.1, alpha=0.5, kernel="gaussian", function="power", softness=0.0):
    """The block, one step after another, for one map (C, H, W) in fp64."""
    rows = x.reshape(len(x), -1)
    energy = (rows**2).sum(1, keepdims=True)
    length = np.sqrt((1 - softness) * energy + softness * energy.mean())
    rows = np.divide(rows, length, out=np.zeros_like(rows), where=length > 0)
    K = {
        "gaussian": np.exp(-theta * ((rows[:, None] - rows[None]) ** 2).sum(2)),
        "polynomial": (1 + theta * rows @ rows.T) ** 2,
        "linear": rows @ rows.T,
    }[kernel]
    K = K + 1e-3 * np.trace(K) / len(K) * np.eye(len(K))
    H = (scipy.linalg.logm(K) if function == "log" else scipy.linalg.fractional_matrix_power(K, alpha)).real
    return (H / np.linalg.norm(H))[np.triu_indices(len(K))]


def feature_map(kind):
    x = torch.rand(6, *((1, 1) if kind == "1x1" else (3, 4)), dtype=torch.float64) + 0.1
    if kind == "dead":
        x[:2] = 0
    if kind == "duplicate":
        x[1:3] = x[0]
    return x


@pytest.mark.parametrize("kind", ["generic", "dead", "duplicate", "1x1"])
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "polynomial"}, {"kernel": "linear"}, {"function": "log"}, {"softness": 0.8}], ids=str
)
def test_values_and_all_gradients_agree_with_the_slow_formula(kind, options):
    pool, x = kr.KSPDPool(6, **options).double(), feature_map(kind).requires_grad_()
    weights, values = np.sin(np.arange(21.0)), x.detach().numpy()
    out = pool(x[None])[0]
    np.testing.assert_allclose(out.detach(), reference(values, **options), atol=1e-6)
    out.backward(torch.from_numpy(weights))

    def slope(at):
        return weights @ (at(1e-6) - at(-1e-6)) / 2e-6

    direction = torch.randn_like(x).numpy() * (values != 0)  # A dead channel has no direction to move along.
    expected = slope(lambda h: reference(values + h * direction, **options))
    assert (x.grad.numpy() * direction).sum() == pytest.approx(expected, rel=1e-4, abs=1e-6)
    if pool.theta is not None:
        expected = slope(lambda h: reference(values, theta=0.1 * np.exp(h), **options))
        assert pool.log_theta.grad.item() == pytest.approx(expected, rel=1e-4, abs=1e-6)
    if pool.alpha is not None:
        expected = slope(lambda h: reference(values, alpha=0.5 + h, **options))
        assert pool.raw_alpha.grad.item() == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_theta_and_alpha_stay_in_range_and_can_come_back():
    pool = kr.KSPDPool(4)
    with torch.no_grad():
        pool.raw_alpha.fill_(7)
        pool.log_theta.fill_(-50)
    assert (pool.alpha.item(), pool.theta.item()) == pytest.approx((1, 1e-3))
    (pool.alpha - pool.theta).backward()
    assert pool.raw_alpha.grad > 0 > pool.log_theta.grad


def test_autocast_does_not_reach_the_block():
    pool, x = kr.KSPDPool(32), torch.rand(2, 32, 5, 5).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(pool(x), pool(x.float()))


def test_a_pool_trained_with_one_solver_runs_with_the_other():
    x = torch.rand(2, 64, 7, 7)
    torch.testing.assert_close(kr.KSPDPool(64, solver="matmul")(x), kr.KSPDPool(64)(x), atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_whole_pool_compiles(backend):
    pool, x = kr.KSPDPool(16, reduce_to=8, solver="matmul"), torch.rand(3, 16, 4, 4, requires_grad=True)
    results = []
    for module in (pool, torch.compile(pool, fullgraph=True, backend=backend)):
        out = module(x)
        results.append([out, *torch.autograd.grad(out.sin().sum(), [x, *pool.parameters()])])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-2)
