"""The paper's frozen pipeline: PCA, standardise, unit length, linear SVM. No gradient is taken."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._data import Sample
from .._embedding import Feed, View, fit_neck, initialize_pools, principal_directions, some_of
from .._models import Classifier
from .._pooling import unit


@torch.no_grad()
def fit_svm(feed: Feed, samples: Sequence[Sample]) -> None:
    """The PCA becomes the neck's linear layer and the SVM the classifier, so the result is an ordinary model."""
    from sklearn.svm import LinearSVC

    model, samples = feed.model, some_of(samples, len(samples))
    projection, classes, views = model.neck.projection, model.classes, [View(sample.path) for sample in samples]
    assert projection is not None and classes is not None and isinstance(model.classifier, Classifier)
    initialize_pools(feed, views)

    def standardised(x: Tensor) -> Tensor:
        directions, variances = principal_directions(x, projection.out_features)
        spare = projection.out_features - len(directions)
        return torch.nn.functional.pad(directions.div_(variances.sqrt()[:, None]), (0, 0, 0, spare))

    sketches = fit_neck(model, (batch.tensors[0] for batch in feed.describe(views)), standardised)
    if feed.processes.is_main:
        features = unit(sketches @ projection.weight.cpu().T)
        numbers = {name: number for number, name in enumerate(classes)}
        svm = LinearSVC(random_state=0).fit(features.numpy(), [numbers[sample.label or ""] for sample in samples])
        weight, bias = torch.from_numpy(svm.coef_), torch.from_numpy(svm.intercept_)
        if len(classes) == 2:  # Two classes share one hyperplane.
            weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
        model.classifier.set_linear(weight, bias)
    feed.processes.copy_from_main(model)
