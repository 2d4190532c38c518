"""Fitting the neck and the classifier to labelled images, in closed form and in one pass over any number of them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._data import View
from .._errors import KSPDError
from .._models import Classifier
from .classifier import linear_classifier
from .compression import by_classes
from .fitting import (
    MAX_SAMPLE,
    describe_windows,
    descriptors_of,
    fit_statistics,
    fitting_device,
    set_projection,
    sketches_of,
)
from .moments import Labelled, moments_of
from .runner import Runner

_VALUES_IN_A_SAMPLE = 2**28
_LENGTHS_MEASURED = 1024
# What separates the training classes is worth less to a search among other ones.
_EMPHASIS_FOR_SEEN, _EMPHASIS_FOR_UNSEEN = 0.7, 0.3


def sample_of_classes(targets: np.ndarray, size: int) -> np.ndarray:
    """The positions of up to `size` items, in a random order. The classes take turns, so small ones are in it too."""
    shuffled = np.random.default_rng(0).permutation(len(targets))
    by_class = np.argsort(targets[shuffled], kind="stable")
    ordered = targets[shuffled][by_class]
    turns = np.empty(len(targets), int)
    turns[by_class] = np.arange(len(targets)) - np.searchsorted(ordered, ordered)
    return shuffled[np.sort(np.argsort(turns, kind="stable")[:size])]


@torch.no_grad()
def fit_to_classes(
    runner: Runner,
    views: Sequence[View],
    targets: np.ndarray,
    whitening: float,
    *,
    for_unseen: Runner | None = None,
    classifier: bool = True,
) -> None:
    """Fit the head of the runner's model, which is in evaluation mode. It passes over views that cannot be read.

    Args:
        targets: The number of each view's class.
        whitening: See `by_classes`.
        for_unseen: If the search will be among other classes than these, a runner that can give the maps.
        classifier: Whether to fit that too, where the model has one.
    """
    model, neck, device = runner.model, runner.model.neck, fitting_device(runner.model)
    runner.source.prepare(views)
    chosen = sample_of_classes(targets, min(MAX_SAMPLE, _VALUES_IN_A_SAMPLE // neck.folded))
    sampled, read = [views[i] for i in chosen], list[int]()
    descriptors = fit_statistics(model, descriptors_of(runner, sampled, read))
    if not read:
        raise KSPDError("None of the training images can be read. Check that their disk is still there.")
    if neck.projection is None and not (classifier and model.num_classes):
        return

    def vectors_of(descriptors: Tensor) -> Tensor:
        return (neck(descriptors) if neck.projection is None else neck.sketch(descriptors)).to(device)

    def others() -> Iterator[Labelled]:
        rest = np.setdiff1d(np.arange(len(views)), chosen)
        for batch in runner.run([views[i] for i in rest], ["descriptor"], "Fitting"):
            if batch.positions:
                numbers = torch.from_numpy(targets[rest[batch.positions]])
                yield vectors_of(batch.tensors["descriptor"]), numbers.to(device)

    sample = torch.cat([vectors_of(batch) for batch in descriptors])
    numbers = torch.from_numpy(targets[chosen[read]]).to(device)
    moments = moments_of((sample, numbers), max(model.num_classes, int(targets.max()) + 1), others())

    rows, length = None, 1.0
    if neck.projection is not None:
        windows = None
        # They serve new classes alone, and more images than values leave them no direction to add.
        if for_unseen is not None and len(sample) < neck.folded:
            windows = sketches_of(model, describe_windows(for_unseen, sampled))
        emphasis = _EMPHASIS_FOR_SEEN if for_unseen is None else _EMPHASIS_FOR_UNSEEN
        rows = set_projection(model, by_classes(moments, neck.out_features, whitening, emphasis, windows))
        length = (sample[:_LENGTHS_MEASURED] @ rows.T).norm(dim=1).mean().item()
    if classifier and isinstance(model.classifier, Classifier):
        weight = linear_classifier(moments, rows, length)
        model.classifier.set_linear(weight, weight.new_zeros(len(weight)))
