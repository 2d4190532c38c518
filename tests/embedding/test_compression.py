import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from kspd_retrieval._embedding.compression import by_classes, by_variance, principal_directions, ridge, ridge_within


@pytest.mark.parametrize("shape", [(20, 300), (300, 20)])
def test_principal_directions_agree_with_scikit_learn(shape):
    x = torch.randn(shape).double() * torch.linspace(1, 3, shape[1])
    directions, variances = principal_directions(x - x.mean(0), 5)
    pca = PCA(5, svd_solver="full").fit(x)
    np.testing.assert_allclose(np.abs(directions.numpy() @ pca.components_.T), np.eye(5), atol=1e-6)
    np.testing.assert_allclose(variances * len(x) / (len(x) - 1), pca.explained_variance_)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_few_images_give_a_compression_that_keeps_later_ones_apart(count):
    torch.manual_seed(1)  # With 0, the images would be the rows of the compression's own random projection.
    weight, later = by_variance(torch.randn(count, 2000), 256), torch.randn(10, 2000)
    ratios = torch.pdist(later @ weight.T) / torch.pdist(later)
    assert 0.8 < ratios.min() < ratios.max() < 1.2


def test_what_varies_within_classes_is_damped():
    targets = torch.arange(200) % 10
    x = torch.randn(10, 8)[targets] + 0.1 * torch.randn(200, 8)
    x[:, 0] += 5 * torch.randn(200)
    gains = by_classes(x, targets, 16, whitening=2, emphasis=0).norm(dim=0)
    assert gains[0] == pytest.approx(17**-0.5, abs=0.01)  # It holds nearly all of the variance: λ = 8 · mean λ.
    assert gains[1:].min() > 0.95


def test_windows_add_what_the_images_do_not_span_and_repeat_nothing():
    x, windows, targets = torch.zeros(40, 200), torch.zeros(300, 200), torch.arange(40) % 2
    x[:, :4], windows[:, :10] = torch.randn(40, 4), torch.randn(300, 10)
    alone, helped = (by_classes(x, targets, 12, 4, 0, extra) for extra in (None, windows))
    gram = helped.T @ helped
    torch.testing.assert_close(gram[:4, :4], (alone.T @ alone)[:4, :4], atol=1e-4, rtol=0)
    torch.testing.assert_close(gram[4:10, 4:10], 0.7**2 * torch.eye(6), atol=1e-4, rtol=0)
    assert gram[10:].abs().max() < 1e-4 < alone[:, 10:].abs().mean()


@pytest.mark.parametrize("shape", [(20, 300), (300, 20)])
def test_ridge_agrees_with_scikit_learn_and_survives_the_compression(shape):
    x, targets = torch.randn(shape), torch.arange(shape[0]) % 3
    expected = (
        Ridge(alpha=0.3 * x.square().sum(1).mean().item(), fit_intercept=False).fit(x, torch.eye(3)[targets]).coef_
    )
    np.testing.assert_allclose(ridge(x, targets, 3), expected, atol=1e-5)
    projection = by_classes(x, targets, 8, whitening=2, emphasis=0.5)
    np.testing.assert_allclose(ridge_within(x, targets, 3, projection) @ projection, expected, atol=1e-4)
