"""Fitting the neck and the classifier to labelled images, in closed form and in one pass over any number of them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .._data import View
from .._models import Classifier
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
from .weighing import weigh_parts

_VALUES_IN_A_SAMPLE = 2**28
_LENGTHS_MEASURED = 1024
# What separates the training classes is worth less to a search among other ones. Among the same ones, more of it
# raises MAP@R and lowers recall@8: the classes shrink to points, and a wrong first match brings its whole class along.
# A backbone's token holds a class together already, so it has MAP@R to spare.
_EMPHASIS_FOR_UNSEEN, _EMPHASIS_FOR_SEEN, _EMPHASIS_WITH_TOKEN = 0.3, 0.7, 0.45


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
    unseen: bool = False,
    maps: Runner | None = None,
    classifier: bool = True,
) -> None:
    """Fit the head of the runner's model, which is in evaluation mode.

    Args:
        targets: The number of each view's class.
        whitening: See `by_classes`.
        unseen: Whether the search will be among other classes than these.
        maps: A runner that can give the backbone's maps, if `runner` has cached past them.
        classifier: Whether to fit that too, where the model has one.
    """
    model, neck, device = runner.model, runner.model.neck, fitting_device(runner.model)
    runner.source.prepare(views)
    weigh_parts(runner, views, targets, whitening, unseen)
    chosen = sample_of_classes(targets, min(MAX_SAMPLE, _VALUES_IN_A_SAMPLE // neck.sketch_size))
    sampled = [views[i] for i in chosen]
    batches = fit_statistics(model, runner.run_checked(sampled, ["descriptor"], "Describing"))
    if neck.projection is None and not (classifier and model.num_classes):
        return

    def others() -> Iterator[Labelled]:
        rest = np.setdiff1d(np.arange(len(views)), chosen)
        for batch in runner.run_checked([views[i] for i in rest], ["descriptor"], "Fitting"):
            numbers = torch.from_numpy(targets[rest[batch.positions]])
            yield sketch(model, batch.tensors["descriptor"]).to(device), numbers.to(device)

    sample, read = sketch_all(model, batches, device)
    numbers = torch.from_numpy(targets[chosen[read]]).to(device)
    moments = moments_of((sample, numbers), max(model.num_classes, int(targets.max()) + 1), others())

    rows, length = None, 1.0
    if neck.projection is not None:
        windows = None
        # They serve new classes alone, and more images than values leave them no direction to add.
        if unseen and len(sample) < neck.sketch_size:
            windows = torch.cat([sketch(model, part).to(device) for part in describe_windows(maps or runner, sampled)])
        among_seen = _EMPHASIS_WITH_TOKEN if model.backbone.token_size else _EMPHASIS_FOR_SEEN
        emphasis = _EMPHASIS_FOR_UNSEEN if unseen else among_seen
        rows = set_projection(model, by_classes(moments, neck.out_features, whitening, emphasis, windows))
        length = (sample[:_LENGTHS_MEASURED] @ rows.T).norm(dim=1).mean().item()
    if classifier and isinstance(model.classifier, Classifier):
        weight = linear_classifier(moments, rows, length)
        model.classifier.set_linear(weight, weight.new_zeros(len(weight)))
