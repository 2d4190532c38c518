import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from kspd_retrieval._embedding.classifier import linear_classifier, ridge, ridge_within
from kspd_retrieval._embedding.compression import by_classes, by_neighbours
from kspd_retrieval._embedding.labelled_fit import sample_of_classes
from kspd_retrieval._embedding.moments import moments_of, principal_directions
from kspd_retrieval._pooling import unit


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
    weight, later = by_neighbours(torch.randn(count, 2000), 256), torch.randn(10, 2000)
    ratios = torch.pdist(later @ weight.T) / torch.pdist(later)
    assert 0.8 < ratios.min() < ratios.max() < 1.2


def test_without_labels_what_differs_between_neighbours_is_damped():
    targets = torch.arange(400) % 20
    centres, poses = torch.randn(20, 20), torch.randn(400, 20)
    x = torch.cat([centres[targets] + 0.1 * torch.randn(400, 20), 0.7 * poses], 1)
    gains = by_neighbours(x - x.mean(0), 40).norm(dim=0)
    assert gains[:20].min() > 0.9 and gains[20:].max() < 0.6  # Though the classes' directions are the stronger.


def test_exact_copies_leave_the_compression_finite():
    assert by_neighbours(torch.randn(3, 50).repeat(10, 1), 8).isfinite().all()


def test_what_varies_within_classes_is_damped():
    targets = torch.arange(200) % 10
    x = torch.randn(10, 8)[targets] + 0.1 * torch.randn(200, 8)
    x[:, 0] += 5 * torch.randn(200)
    gains = by_classes(moments_of((x, targets), 10), 16, whitening=2, emphasis=0).norm(dim=0)
    assert gains[0] == pytest.approx(17**-0.5, abs=0.01)  # It holds nearly all of the variance: λ = 8 · mean λ.
    assert gains[1:].min() > 0.95


def test_windows_add_what_the_images_do_not_span_and_repeat_nothing():
    x, windows, targets = torch.zeros(40, 200), torch.zeros(300, 200), torch.arange(40) % 2
    x[:, :4], windows[:, :10] = torch.randn(40, 4), torch.randn(300, 10)
    alone, helped = (by_classes(moments_of((x, targets), 2), 12, 4, 0, extra) for extra in (None, windows))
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
    moments = moments_of((x, targets), 3)
    np.testing.assert_allclose(ridge(moments) @ moments.directions, expected, atol=1e-5)
    projection = by_classes(moments, 8, whitening=2, emphasis=0.5)
    np.testing.assert_allclose(ridge_within(moments, projection) @ projection, expected, atol=1e-4)


@pytest.mark.parametrize("width", [20, 300])
def test_streamed_moments_are_those_of_all_vectors_within_the_samples_span(width):
    targets = torch.randint(7, (3000,))
    x = (torch.randn(7, width)[targets] + torch.randn(3000, width) * torch.linspace(0.5, 2, width)).double()
    moments = moments_of((x[:50], targets[:50]), 8, zip(x[50:].split(37), targets[50:].split(37), strict=True))
    inside = x @ torch.linalg.pinv(x[:50]) @ x[:50]
    directions = moments.directions
    torch.testing.assert_close(directions.T @ (moments.squares[:, None] * directions), inside.T @ inside)
    torch.testing.assert_close(moments.sums @ directions, torch.eye(8).double()[targets].T @ inside)
    assert moments.counts.tolist() == np.bincount(targets, minlength=8).tolist()
    assert moments.mean_square == pytest.approx(x.square().sum(1).mean().item())


def test_the_sample_has_every_class_of_a_long_tail_before_it_has_more_of_any():
    targets = np.repeat(np.arange(120), 5000 // np.arange(1, 121) ** 2 + 1)
    chosen = sample_of_classes(targets, 300)
    assert len(set(chosen)) == 300
    taken, sizes = np.bincount(targets[chosen], minlength=120), np.bincount(targets)
    assert (taken >= np.minimum(sizes, taken.max() - 1)).all()


@pytest.mark.parametrize("sizes", [[3] * 600, [2000] + [2] * 11], ids=["many classes", "a long tail"])
def test_every_class_can_be_predicted(sizes):
    centres, targets = torch.randn(len(sizes), 200), torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    x = centres[targets] + 0.7 * torch.randn(len(targets), 200)
    chosen = np.isin(np.arange(len(x)), sample_of_classes(targets.numpy(), 256))
    moments = moments_of((x[chosen], targets[chosen]), len(sizes), [(x[~chosen], targets[~chosen])])
    rows = by_classes(moments, 64, whitening=4, emphasis=0.7)
    logits = unit((centres + 0.7 * torch.randn_like(centres)) @ rows.T) @ linear_classifier(moments, rows).T
    assert (logits.argmax(1) == torch.arange(len(sizes))).float().mean() > 0.99
    assert logits.softmax(1).diagonal().median() > 0.9


def test_classes_of_one_image_show_no_variance_to_damp():
    x = torch.randn(30, 8) * torch.logspace(0, 1, 8)
    gains = torch.linalg.svdvals(by_classes(moments_of((x, torch.arange(30)), 30), 16, whitening=4, emphasis=0))
    torch.testing.assert_close(gains, torch.ones(8), atol=0.01, rtol=0)
