"""Fits the neck and the classifier to labelled images, in closed form and in bounded memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .._data import View
from .._models import Classifier, PooledNet
from .classifier import linear_classifier
from .compression import by_classes
from .fitting import (
    MAX_SAMPLE,
    describe_windows,
    fit_statistics,
    fitting_device,
    set_projection,
    sketch,
    sketch_all,
)
from .moments import Labelled, moments_of
from .runner import Runner

_VALUES_IN_A_SAMPLE = 2**28
_LENGTHS_MEASURED = 1024
# The emphasis is the weight of the directions that separate the training classes; see `by_classes`.
# They are worth less to a search among other classes.
_EMPHASIS_FOR_UNSEEN = 0.3
# In a search among the same classes, more emphasis raises MAP@R but lowers recall@8. The classes
# shrink to points, so a wrong first match brings its whole class along.
_EMPHASIS_FOR_SEEN = 0.7
# A backbone's token already keeps each class together, so it needs less emphasis for MAP@R.
_EMPHASIS_WITH_TOKEN = 0.45


def emphasis_for(model: PooledNet, unseen: bool) -> float:
    if unseen:
        return _EMPHASIS_FOR_UNSEEN
    if model.backbone.token_size:
        return _EMPHASIS_WITH_TOKEN
    return _EMPHASIS_FOR_SEEN


def sample_of_classes(targets: np.ndarray, size: int) -> np.ndarray:
    """Return the positions of up to `size` items, in a random order.

    The classes take turns to contribute an item, so that small classes are in the sample too.
    """
    shuffled = np.random.default_rng(0).permutation(len(targets))
    by_class = np.argsort(targets[shuffled], kind="stable")
    sorted_targets = targets[shuffled][by_class]
    class_starts = np.searchsorted(sorted_targets, sorted_targets)
    # An item's turn is the number of items of its class that come before it in the shuffle.
    turns = np.empty(len(targets), int)
    turns[by_class] = np.arange(len(targets)) - class_starts
    earliest = np.argsort(turns, kind="stable")[:size]
    return shuffled[np.sort(earliest)]


@torch.no_grad()
def fit_to_classes(
    runner: Runner,
    views: Sequence[View],
    targets: np.ndarray,
    whitening: float,
    *,
    unseen: bool = False,
    maps: Runner | None = None,
    classifier: bool = True,
) -> None:
    """Fit the neck and the classifier of the runner's model, which must be in evaluation mode.

    A sample of the views is kept in memory, and the others are streamed once; see `moments.py`.

    Args:
        targets: The number of each view's class.
        whitening: How strongly the variation within classes is damped; see `by_classes`.
        unseen: Whether the embeddings will be used to search among other classes than these.
        maps: A runner that can return the backbone's feature maps. It is needed if `runner`
            starts from cached descriptors.
        classifier: Whether to fit the classifier too, if the model has one.
    """
    model = runner.model
    neck = model.neck
    device = fitting_device(model)
    runner.source.prepare(views)

    chosen = sample_of_classes(targets, min(MAX_SAMPLE, _VALUES_IN_A_SAMPLE // neck.sketch_size))
    sampled_views = [views[i] for i in chosen]
    batches = fit_statistics(model, runner.run_checked(sampled_views, ["descriptor"], "Describing"))
    if neck.projection is None and not (classifier and model.num_classes):
        return

    def outside_sample() -> Iterator[Labelled]:
        rest = np.setdiff1d(np.arange(len(views)), chosen)
        for batch in runner.run_checked([views[i] for i in rest], ["descriptor"], "Fitting"):
            batch_targets = torch.from_numpy(targets[rest[batch.positions]])
            yield sketch(model, batch.tensors["descriptor"]).to(device), batch_targets.to(device)

    sample, positions = sketch_all(model, batches, device)
    sample_targets = torch.from_numpy(targets[chosen[positions]]).to(device)
    class_count = max(model.num_classes, int(targets.max()) + 1)
    moments = moments_of((sample, sample_targets), class_count, outside_sample())

    rows = None
    length = 1.0
    if neck.projection is not None:
        windows = None
        # Windows help only new classes. They add nothing if the sample spans every direction.
        if unseen and len(sample) < neck.sketch_size:
            described = describe_windows(maps or runner, sampled_views)
            windows = torch.cat([sketch(model, batch).to(device) for batch in described])
        rows = by_classes(moments, neck.out_features, whitening, emphasis_for(model, unseen), windows)
        rows = set_projection(model, rows)
        length = (sample[:_LENGTHS_MEASURED] @ rows.T).norm(dim=1).mean().item()
    if classifier and isinstance(model.classifier, Classifier):
        weight = linear_classifier(moments, rows, length)
        model.classifier.set_linear(weight, weight.new_zeros(len(weight)))
