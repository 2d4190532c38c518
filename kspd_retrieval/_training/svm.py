"""The paper's frozen pipeline: PCA, standardise, unit length, linear SVM. No gradient is taken."""

from collections.abc import Sequence

import torch

from .._console import some
from .._data import Sample, View
from .._embedding import (
    Runner,
    fit_statistics,
    initialize_pools,
    principal_directions,
    set_projection,
    sketch_all,
    some_of,
)
from .._errors import KSPDError
from .._models import Classifier
from .._pooling import unit

# The PCA's images. The paper's training sets all fit.
_SAMPLE = 8192


@torch.no_grad()
def fit_svm(runner: Runner, samples: Sequence[Sample]) -> None:
    """The PCA becomes the neck's linear layer and the SVM the classifier, so the result is an ordinary model."""
    from sklearn.svm import LinearSVC

    model, samples = runner.model, some_of(samples, len(samples))
    classes, views = model.classes, [View(sample.path) for sample in samples]
    assert classes is not None and isinstance(model.classifier, Classifier)
    initialize_pools(runner, views)

    batches = fit_statistics(model, runner.run_checked(views[:_SAMPLE], ["descriptor"], "Describing"))
    # Unfolded, the paper's descriptors and their directions take ten gigabytes, which a GPU may not have.
    sketches, read = sketch_all(model, batches, torch.device("cpu"))
    directions, variances = principal_directions(sketches, model.neck.out_features)
    spare = model.neck.out_features - len(directions)
    rows = set_projection(model, torch.nn.functional.pad(directions.div_(variances.sqrt()[:, None]), (0, 0, 0, spare)))

    parts = [unit(sketches @ rows.T)]
    for batch in runner.run_checked(views[_SAMPLE:], ["features"], "Describing"):
        parts.append(batch.tensors["features"].cpu())
        read += [_SAMPLE + position for position in batch.positions]

    numbers = {name: number for number, name in enumerate(classes)}
    targets = [numbers[samples[position].label or ""] for position in read]
    if lost := sorted(set(classes) - {classes[target] for target in targets}):
        raise KSPDError(f"No image of {some(lost)} can be read. Restore them, and go on with --resume.")
    if runner.processes.is_main:
        svm = LinearSVC(random_state=0).fit(torch.cat(parts).numpy(), targets)
        weight, bias = torch.from_numpy(svm.coef_), torch.from_numpy(svm.intercept_)
        if len(classes) == 2:  # Two classes share one hyperplane.
            weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
        model.classifier.set_linear(weight, bias)
    runner.processes.copy_from_main(model)
