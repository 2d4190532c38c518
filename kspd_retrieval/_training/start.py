"""Starting the neck and the classifier in closed form, so that gradient steps begin from a working head."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from .._data import balanced_batches
from .._embedding import MAX_FITTED, by_classes, fit_neck, ridge, some_of
from .._models import Classifier, PooledNet
from .recipe import Recipe

_FITTED_TOGETHER = 8
# Ridge regression aims at 1 for the right class and 0 for the others. As logits, this margin is fairly sure.
_MARGIN = 8.0
# What separates the training classes is worth less to a search among other ones.
_EMPHASIS = {"seen": 0.7, "unseen": 0.3}


@torch.no_grad()
def fit_head(
    model: PooledNet, describe: Callable[[list[int]], Iterable[Tensor]], targets: np.ndarray, recipe: Recipe
) -> None:
    """`describe` gives the descriptors of the views with those numbers, whose classes are in `targets`.

    With no projection, as in the paper, only the neck's statistics are fitted.
    """
    # The sample is made of groups from one class, so that even tiny classes show how a class varies.
    groups = balanced_batches(targets, 1, _FITTED_TOGETHER, [0]).ravel()
    chosen = some_of(list(dict.fromkeys(groups.tolist()))[:MAX_FITTED], MAX_FITTED)
    classes, size = torch.from_numpy(targets[chosen]), model.neck.out_features
    whitening, emphasis = recipe.train.whitening, _EMPHASIS[recipe.data.protocol]
    sketches = fit_neck(model, describe(chosen), lambda x: by_classes(x, classes, size, whitening, emphasis))
    if model.neck.projection is not None and isinstance(model.classifier, Classifier):
        projection = model.neck.projection.weight.cpu()
        length = (sketches @ projection.T).norm(dim=1).mean()  # The classifier gets its input at unit length.
        weight = ridge(sketches, classes, model.num_classes, projection) * (length * _MARGIN)
        model.classifier.set_linear(weight, torch.zeros(len(weight)))
