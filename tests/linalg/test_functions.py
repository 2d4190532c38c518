import multiprocessing
import sys

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kspd_retrieval as kr
from kspd_retrieval._linalg import products

D = 12


def gaussian_kernel(d, positions=9, dead=0):
    rows = torch.nn.functional.normalize(torch.randn(d, positions, dtype=torch.float64).relu(), dim=1)
    rows[:dead] = 0
    return (-0.1 * torch.cdist(rows, rows).square()).exp()


MATRICES = {
    "identity": lambda: torch.eye(D, dtype=torch.float64),
    "rank one": lambda: (v := torch.randn(D, 1, dtype=torch.float64)) @ v.T,
    "dead channels": lambda: gaussian_kernel(D, dead=4),
    "generic": lambda: (x := torch.randn(D, 2 * D, dtype=torch.float64)) @ x.T,
}


def function(K, alpha, **options):
    return kr.matrix_log(K, **options) if alpha is None else kr.matrix_power(K, alpha, **options)


def by_scipy(K, alpha):
    shifted = K + 1e-3 * np.trace(K) / len(K) * np.eye(len(K))
    return (scipy.linalg.logm(shifted) if alpha is None else scipy.linalg.fractional_matrix_power(shifted, alpha)).real


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def value_and_gradient(K, alpha, weights, **options):
    K = K.clone().requires_grad_()
    value = function(K, alpha, **options)
    return value.detach(), torch.autograd.grad(value, K, weights.to(value))[0]


@pytest.mark.parametrize("alpha", [None, 0.1, 0.5, 1.0, 2.5, -0.5])
@pytest.mark.parametrize("name", MATRICES)
def test_values_and_gradients_agree_with_scipy(name, alpha):
    K, weights, direction = MATRICES[name](), torch.randn(D, D).double(), torch.randn(D, D).double()
    direction = (direction + direction.T).numpy()
    value, gradient = value_and_gradient(K, alpha, weights)
    assert error(value, torch.from_numpy(by_scipy(K.numpy(), alpha))) < 1e-9
    change = (by_scipy(K.numpy() + 1e-7 * direction, alpha) - by_scipy(K.numpy() - 1e-7 * direction, alpha)) / 2e-7
    assert (gradient.numpy() * direction).sum() == pytest.approx((weights.numpy() * change).sum(), rel=1e-4)


@pytest.mark.parametrize("solver", ["eigh", "matmul"])
@pytest.mark.parametrize("name", MATRICES)
def test_alphas_gradient_agrees_with_scipy(name, solver):
    K, weights = MATRICES[name](), torch.randn(D, D).double()
    alpha = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    (kr.matrix_power(K, alpha, solver=solver) * weights).sum().backward()
    change = (by_scipy(K.numpy(), 0.4 + 1e-6) - by_scipy(K.numpy(), 0.4 - 1e-6)) / 2e-6
    assert alpha.grad.item() == pytest.approx((weights.numpy() * change).sum(), rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("alpha", [None, 0.1, 0.3, 0.5, 0.8, 1.0])
def test_matmul_in_fp32_is_close_to_fp64(alpha):
    K, weights = gaussian_kernel(256, 196, dead=30).float(), torch.randn(256, 256)
    exact = value_and_gradient(K.double(), alpha, weights, solver="eigh")
    found = value_and_gradient(K, alpha, weights, solver="matmul")
    assert error(found[0], exact[0]) < 3e-4
    assert error(found[1], exact[1]) < 3e-3


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 9), st.floats(1e-6, 1e6), st.sampled_from(["eigh", "matmul"]))
def test_a_root_squares_to_the_shifted_matrix_at_any_scale(d, rank, scale, solver):
    x = torch.randn(2, 3, d, rank, generator=torch.Generator().manual_seed(d * rank))
    K = scale * x @ x.mT
    root = kr.matrix_power(K, 0.5, solver=solver)
    shifted = K + 1e-3 * K.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] * torch.eye(d)
    assert error(root @ root, shifted.double()) < 1e-3


@pytest.mark.parametrize("solver", ["eigh", "matmul"])
@pytest.mark.parametrize("alpha", [None, 0.5])
def test_a_non_finite_matrix_spoils_only_itself_and_zero_is_finite(alpha, solver):
    K = torch.stack([gaussian_kernel(D), gaussian_kernel(D), torch.zeros(D, D)]).float()
    K[1, 2, 3] = torch.inf
    value, gradient = value_and_gradient(K, alpha, torch.ones(3, D, D), solver=solver)
    assert value[1].isnan().all()
    assert value[[0, 2]].isfinite().all() and gradient[[0, 2]].isfinite().all()
    torch.testing.assert_close(value[0], function(K[0], alpha, solver=solver))


@pytest.mark.parametrize("loudly", [True, False])
def test_a_failed_fp32_decomposition_is_redone_in_fp64(monkeypatch, loudly):
    eigh = torch.linalg.eigh

    def failing(matrices, **options):
        if matrices.dtype == torch.float64:
            return eigh(matrices, **options)
        if loudly:
            raise torch.linalg.LinAlgError("failed to converge")
        return tuple(part * torch.nan for part in eigh(matrices))

    monkeypatch.setattr(torch.linalg, "eigh", failing)
    K = gaussian_kernel(D)
    assert error(kr.matrix_power(K.float(), 0.5), torch.from_numpy(by_scipy(K.numpy(), 0.5))) < 1e-5


def test_matmul_keeps_nothing_under_no_grad():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None), torch.no_grad():
        kr.matrix_power(gaussian_kernel(D).requires_grad_(), 0.5, solver="matmul")
    assert saved == []


@pytest.mark.parametrize("solver", ["eigh", "matmul"])
def test_reduced_precision_settings_change_nothing_and_are_left_as_they_were(solver):
    K, threads = gaussian_kernel(200, 49).float().expand(3, -1, -1), torch.get_num_threads()
    expected = kr.matrix_power(K, 0.5, solver=solver)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(kr.matrix_power(K, 0.5, solver=solver), expected, atol=2e-4, rtol=0)
        assert (torch.get_float32_matmul_precision(), torch.get_num_threads()) == ("medium", threads)
    finally:
        torch.set_float32_matmul_precision("highest")


def _root_in_child(K):
    torch.set_num_threads(1)  # As a DataLoader's worker does.
    sys.exit(int(not kr.matrix_power(K, 0.5).isfinite().all()))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_it_works_after_a_fork():
    K = gaussian_kernel(128).float().expand(8, -1, -1)
    kr.matrix_power(K, 0.5)
    child = multiprocessing.get_context("fork").Process(target=_root_in_child, args=(K,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("K", "options"),
    [(torch.ones(2, 3), {}), (torch.eye(2), {"solver": "svd"}), (torch.eye(2), {"solver": "matmul", "eps": 0})],
)
def test_what_cannot_work_is_refused(K, options):
    with pytest.raises(kr.KSPDError):
        kr.matrix_power(K, 0.5, **options)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("d", [200, 401])
def test_large_roots_solve_their_equations_under_either_library_of_products(d, onednn, monkeypatch):
    monkeypatch.setattr(products, "_ONEDNN", onednn)
    x = torch.randn(3, d, 2 * d, dtype=torch.float64)
    K, weights = x @ x.mT, torch.randn(3, d, d, dtype=torch.float64)
    root, gradient = (part.double() for part in value_and_gradient(K.float(), 0.5, weights, eps=0))
    assert error(root @ root, K) < 1e-5
    assert error(root @ gradient + gradient @ root, (weights + weights.mT) / 2) < 1e-4


@pytest.mark.skipif(not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()), reason="x86 only")
def test_onednn_multiplies_a_slice_without_its_reference_kernel(monkeypatch, capfd):
    monkeypatch.setattr(products, "_ONEDNN", True)
    a, b = torch.randn(1, 200, 16), torch.randn(1, 16, 32)[:, :, 16:]
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        found = products.product(a, b)
    log = capfd.readouterr().out
    assert ",exec," in log and ",ref:" not in log
    torch.testing.assert_close(found, a @ b)
