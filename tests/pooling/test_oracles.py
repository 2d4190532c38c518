"""Each pool against the explicit double sum of its kernel, or the explicit tensor."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.mixture import GaussianMixture

import kspd_retrieval as kr

C = 5


@pytest.fixture
def maps():
    return torch.rand(2, C, 3, 2, dtype=torch.float64)


def sets(maps, unit=False):
    x = maps.flatten(2).mT
    return torch.nn.functional.normalize(x, dim=2) if unit else x


def pool_of(name, **options):
    return kr.create_pool(name, C, **options).double().requires_grad_(False)


def double_mean(kernel, a, b):
    return np.mean([float(kernel(x, y)) for x in a for y in b])


def inner(pool, maps):
    first, second = pool.aggregate(maps)
    return (first @ second).item()


def assignment(pool, x):
    logits = pool.codebook.gamma * torch.nn.functional.normalize(pool.codebook.centres, dim=1) @ x
    return (logits == logits.max()).double() if pool.codebook.hard else logits.softmax(0)


def test_first_order_pools(maps):
    torch.testing.assert_close(pool_of("avg")(maps), sets(maps).mean(1))
    torch.testing.assert_close(pool_of("max")(maps), sets(maps).max(1).values)
    torch.testing.assert_close(pool_of("gem", p=4)(maps), sets(maps).pow(4).mean(1) ** 0.25)


def test_cov_is_the_root_of_the_covariance(maps):
    covariance = np.cov(sets(maps)[0].T)
    root = scipy.linalg.sqrtm(covariance + 1e-3 * np.trace(covariance) / C * np.eye(C))
    np.testing.assert_allclose(pool_of("cov")(maps)[0], (root / np.linalg.norm(root))[np.triu_indices(C)], atol=1e-9)


def test_bilinear_has_the_squared_inner_product_as_its_kernel(maps):
    assert inner(pool_of("bilinear"), maps) == pytest.approx(double_mean(lambda x, y: (x @ y) ** 2, *sets(maps)))


@pytest.mark.parametrize("improved", [False, True])
def test_bilinear_is_the_signed_root_of_the_whole_matrix(maps, improved):
    moments = [(x.T @ x / len(x)).numpy() for x in sets(maps)]
    if improved:
        moments = [scipy.linalg.sqrtm(m + 1e-3 * np.trace(m) / C * np.eye(C)) for m in moments]
    a, b = (np.sign(m.ravel()) * np.sqrt(np.abs(m.ravel()) / np.abs(m).sum()) for m in moments)
    first, second = pool_of("bilinear", improved=improved)(maps)
    assert (first @ second).item() == pytest.approx(a @ b, abs=1e-6)


def test_lowrank_bilinear_projects_the_matrix_that_it_never_forms(maps):
    pool, x = pool_of("lowrank_bilinear", dim=7), sets(maps)[0]
    torch.testing.assert_close(
        pool.aggregate(maps)[0], (pool.directions.T @ (x.T @ x / len(x)) @ pool.directions).diag()
    )


@pytest.mark.parametrize(
    ("name", "options", "unit", "kernel"),
    [
        ("compact_bilinear", {}, False, lambda t: t**2),
        ("maclaurin", {"order": 3}, False, lambda t: t**3),
        ("taylor", {"order": 3}, True, lambda t: sum((2 * t) ** k / math.factorial(k) for k in (1, 2, 3))),
        *(
            ("horde", {"order": 3, "projections": p}, False, lambda t: t**2 + t**3)
            for p in ("fixed", "cascade", "trained")
        ),
    ],
)
def test_a_random_pool_nears_its_kernel_as_it_grows(maps, name, options, unit, kernel):
    expected = double_mean(lambda x, y: kernel(x @ y), *sets(maps, unit))
    coarse, fine = (
        np.mean([abs(inner(pool_of(name, dim=dim, **options), maps) / expected - 1) for _ in range(12)])
        for dim in (8, 8192)
    )
    assert fine < min(0.08, coarse / 4)


@pytest.mark.parametrize("hard", [False, True])
def test_bow_counts_shared_words(maps, hard):
    pool = pool_of("bow", codewords=3, hard=hard)
    expected = double_mean(lambda x, y: assignment(pool, x) @ assignment(pool, y), *sets(maps, True))
    assert inner(pool, maps) == pytest.approx(expected)


def test_vlat_matches_residuals_within_a_cell(maps):
    pool = pool_of("vlat", codewords=3, hard=False)

    def kernel(x, y):
        products = ((x - pool.codebook.centres) * (y - pool.codebook.centres)).sum(1)
        return (assignment(pool, x) * assignment(pool, y)) @ (products + products**2)

    assert inner(pool, maps) == pytest.approx(double_mean(kernel, *sets(maps, True)))


def test_sta_matches_where_the_neighbours_match_too(maps):
    pool, places = pool_of("sta", codewords=2, hard=False), list(itertools.product(range(3), range(2)))
    pairs = [(i, j) for i, p in enumerate(places) for j, q in enumerate(places) if math.dist(p, q) < 2]
    a, b = sets(maps, True)
    match = [[float(assignment(pool, x) @ assignment(pool, y) * (x @ y)) for y in b] for x in a]
    expected = sum(match[x][y] * match[u][v] for x, u in pairs for y, v in pairs) / 36
    assert inner(pool, maps) == pytest.approx(expected)


def test_fisher_holds_the_gradients_of_scikit_learns_mixture(maps):
    from skimage.feature import fisher_vector

    x = sets(maps)[0].numpy()
    mixture = GaussianMixture(2, covariance_type="diag", random_state=0, reg_covar=0.05)
    mixture.fit(np.concatenate([one.numpy() for one in sets(maps)]))
    pool = pool_of("fisher", codewords=2)
    pool.means.copy_(torch.from_numpy(mixture.means_))
    pool.log_variances.copy_(torch.from_numpy(mixture.covariances_).log())
    pool.log_priors.copy_(torch.from_numpy(mixture.weights_).log())
    # scikit-image also has the priors' gradients first, another order, and the other sign for the variances.
    expected = np.sort(np.abs(fisher_vector(x, mixture)[2:]))
    np.testing.assert_allclose(np.sort(pool.aggregate(maps)[0].abs()), expected, atol=1e-8)


@pytest.mark.parametrize("shared", [0, 2])
def test_jcf_projects_the_explicit_tensor(maps, shared):
    pool = pool_of("jcf", dim=4, codewords=3, shared=shared)
    coded = [torch.outer(assignment(pool, x / x.norm()), x) for x in sets(maps)[0]]
    tensor = torch.stack([torch.einsum("mc,nd->mcnd", z, z) for z in coded]).mean(0)
    U, V = pool.projectors.unflatten(1, (-1, C))
    if shared:
        U, V = (torch.einsum("mr,rci->mci", mixture, side) for mixture, side in zip(pool.mixtures, (U, V), strict=True))
    torch.testing.assert_close(pool.aggregate(maps)[0], torch.einsum("mcnd,mci,ndi->i", tensor, U, V))
