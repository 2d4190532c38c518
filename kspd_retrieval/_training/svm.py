"""The paper's pipeline for a frozen backbone: PCA, standardisation, unit length, a linear SVM."""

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

# The PCA uses at most this many images. The paper's training sets are all smaller.
_PCA_IMAGES = 8192


@torch.no_grad()
def fit_svm(runner: Runner, samples: Sequence[Sample]) -> None:
    """Fit the pipeline, with no gradient steps, and store it in the runner's model.

    The PCA becomes the neck's linear layer, and the SVM becomes the classifier. So the result is
    an ordinary model.
    """
    from sklearn.svm import LinearSVC

    model = runner.model
    classes = model.classes
    assert classes is not None and isinstance(model.classifier, Classifier)
    samples = some_of(samples, len(samples))  # Shuffled, so that the first ones are a fair sample.
    views = [View(sample.path) for sample in samples]
    initialize_pools(runner, views)

    described = runner.run_checked(views[:_PCA_IMAGES], ["descriptor"], "Describing")
    batches = fit_statistics(model, described)
    # The paper's full-length descriptors and their directions take ten gigabytes, which a GPU may
    # not have.
    sketches, read_positions = sketch_all(model, batches, torch.device("cpu"))
    directions, variances = principal_directions(sketches, model.neck.out_features)
    directions.div_(variances.sqrt()[:, None])
    spare_rows = model.neck.out_features - len(directions)
    projection = set_projection(model, torch.nn.functional.pad(directions, (0, 0, 0, spare_rows)))

    parts = [unit(sketches @ projection.T)]
    for batch in runner.run_checked(views[_PCA_IMAGES:], ["features"], "Describing"):
        parts.append(batch.tensors["features"].cpu())
        read_positions += [_PCA_IMAGES + position for position in batch.positions]

    numbers = {name: number for number, name in enumerate(classes)}
    targets = [numbers[samples[position].label or ""] for position in read_positions]
    if lost := sorted(set(classes) - {classes[target] for target in targets}):
        raise KSPDError(f"No image of {some(lost)} can be read. Restore those images, and continue with --resume.")
    if runner.processes.is_main:
        svm = LinearSVC(random_state=0).fit(torch.cat(parts).numpy(), targets)
        weight, bias = torch.from_numpy(svm.coef_), torch.from_numpy(svm.intercept_)
        if len(classes) == 2:  # scikit-learn fits a single hyperplane for two classes.
            weight, bias = torch.cat([-weight, weight]), torch.cat([-bias, bias])
        model.classifier.set_linear(weight, bias)
    runner.processes.copy_from_main(model)
