import torch
from sklearn.linear_model import Ridge

from kspd_retrieval._training.start import ridge


def test_the_classifier_starts_as_scikit_learns_ridge_regression():
    x, targets = torch.nn.functional.normalize(torch.randn(40, 8)), torch.arange(40) % 3
    expected = Ridge(alpha=40 / 8, fit_intercept=False).fit(x, torch.eye(4)[targets]).coef_
    torch.testing.assert_close(ridge(x, targets, 4), torch.from_numpy(expected).float())
