"""Starting the neck and the classifier in closed form, so that gradient steps begin from a working head."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from .._data import balanced_batches
from .._embedding import MAX_FITTED, by_classes, fit_neck, some_of
from .._models import Classifier, PooledNet
from .._pooling import unit

_FITTED_TOGETHER = 8
# Ridge regression aims at 1 for the right class and 0 for the others. As logits, this margin is fairly sure.
_MARGIN = 8.0


def ridge(x: Tensor, targets: Tensor, classes: int) -> Tensor:
    """(classes, d): least squares from rows of unit length to one-hot targets, shrunk by their mean variance."""
    sums = x.new_zeros(classes, x.shape[1]).index_add_(0, targets, x)
    return torch.linalg.solve(x.T @ x + torch.eye(x.shape[1]) * (len(x) / x.shape[1]), sums.T).T


@torch.no_grad()
def fit_head(
    model: PooledNet, describe: Callable[[list[int]], Iterable[Tensor]], targets: np.ndarray, whitening: float
) -> None:
    """`describe` gives the descriptors of the views with those numbers, whose classes are in `targets`.

    With no projection, as in the paper, only the neck's statistics are fitted.
    """
    # The sample is made of groups from one class, so that even tiny classes show how a class varies.
    groups = balanced_batches(targets, 1, _FITTED_TOGETHER, [0]).ravel()
    chosen = some_of(list(dict.fromkeys(groups.tolist()))[:MAX_FITTED], MAX_FITTED)
    classes, size = torch.from_numpy(targets[chosen]), model.neck.out_features
    sketches = fit_neck(model, describe(chosen), lambda x: by_classes(x, classes, size, whitening))
    if model.neck.projection is not None and isinstance(model.classifier, Classifier):
        weight = ridge(unit(sketches @ model.neck.projection.weight.cpu().T), classes, model.num_classes)
        model.classifier.set_linear(weight * _MARGIN, torch.zeros(len(weight)))
