"""Starting the neck and the classifier in closed form, so that gradient steps begin from a working head."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from .._data import balanced_batches
from .._embedding import MAX_FITTED, Feed, View, by_classes, describe_windows, fit_neck, ridge, ridge_within, some_of
from .._models import Classifier
from .recipe import Recipe

_FITTED_TOGETHER = 8
_VALUES_FOR_CLASSIFIER = 2**27
# Ridge regression aims at 1 for the right class and 0 for the others. As logits, this margin is fairly sure.
_MARGIN = 8.0
# What separates the training classes is worth less to a search among other ones.
_EMPHASIS = {"seen": 0.7, "unseen": 0.3}


@torch.no_grad()
def fit_head(
    feed: Feed,
    describe: Callable[[Sequence[View]], Iterable[Tensor]],
    views: Sequence[View],
    targets: np.ndarray,
    recipe: Recipe,
) -> None:
    """`describe` gives the descriptors of some of `views`, whose classes are in `targets`.

    The paper's head with no projection has only its statistics fitted, and its classifier starts at random.
    """
    # The sample is made of groups from one class, so that even tiny classes show how a class varies.
    groups = balanced_batches(targets, 1, _FITTED_TOGETHER, [0]).ravel()
    chosen = some_of(list(dict.fromkeys(groups.tolist()))[:MAX_FITTED], MAX_FITTED)
    model, neck, classes = feed.model, feed.model.neck, torch.from_numpy(targets[chosen])
    views = [views[i] for i in chosen]

    def compress(x: Tensor) -> Tensor:
        windows = None
        # They serve new classes alone, and more images than values leave them no direction to add.
        if recipe.data.protocol == "unseen" and len(x) < x.shape[1]:
            windows = torch.cat([neck.sketch(batch).cpu() for batch in describe_windows(feed, views)])
        emphasis = _EMPHASIS[recipe.data.protocol]
        return by_classes(x, classes, neck.out_features, recipe.train.whitening, emphasis, windows)

    sketches = fit_neck(model, describe(views), compress)
    if not isinstance(model.classifier, Classifier):
        return
    if neck.projection is not None:
        projection = neck.projection.weight.cpu()
        length = (sketches @ projection.T).norm(dim=1).mean()  # The classifier gets its input at unit length.
        weight = ridge_within(sketches, classes, model.num_classes, projection) * (length * _MARGIN)
    elif recipe.model.head == "tuned":
        most = _VALUES_FOR_CLASSIFIER // neck.out_features
        features = torch.cat([neck(batch).cpu() for batch in describe(views[:most])])
        weight = ridge(features, classes[:most], model.num_classes) * _MARGIN
    else:
        return
    model.classifier.set_linear(weight, torch.zeros(len(weight)))
