"""`kspd predict`: naming the likeliest classes of images with a model's classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._console import some, warn
from .._data import View, read_data
from .._distributed import Processes
from .._embedding import UNFITTED, Runner
from .._errors import KSPDError
from .._files import StrPath
from .._models import load_model
from .._reports import Card, Row, gallery_page, isolated

_CLASSES_KEPT = 5


@dataclass(frozen=True)
class Prediction:
    """An image and its likeliest classes, as (label, probability), the likeliest first."""

    path: Path
    classes: list[tuple[str, float]]


def predict(
    source: StrPath,
    data: Sequence[StrPath],
    split: str | None,
    device: str | None,
) -> list[Prediction]:
    """Classify the images in each item of `data` with the model `source`, skipping damaged ones."""
    samples = [sample for part in data for sample in read_data(part, split).samples]
    model = load_model(source)
    if not model.num_classes:
        raise KSPDError(
            f"{source} has no classifier. Index labelled images with `kspd index build`. "
            "Then `kspd index query` names an image by its neighbours."
        )
    if model.is_unfitted:
        warn(UNFITTED)
    names = model.classes or [str(number) for number in range(model.num_classes)]

    predictions = []
    runner = Runner.of(model, Processes.launched(device))
    views = [View(sample.path) for sample in samples]
    for batch in runner.run_to_cpu(views, ["logits"], "Predicting"):
        for problem in batch.problems:
            warn(f"Skipped an image. {problem}")
        top = batch.tensors["logits"].softmax(1).topk(min(_CLASSES_KEPT, len(names)))
        rows = zip(batch.positions, top.indices.tolist(), top.values.tolist(), strict=True)
        for position, numbers, probabilities in rows:
            labels = [names[number] for number in numbers]
            classes = list(zip(labels, probabilities, strict=True))
            predictions.append(Prediction(samples[position].path, classes))
    if not predictions:
        raise KSPDError(f"None of the images in {some(data)} could be read. Replace them with undamaged copies.")
    return predictions


def predictions_page(predictions: Sequence[Prediction]) -> str:
    cards = []
    for prediction in predictions:
        first, *others = (f"{isolated(name)} {probability:.0%}" for name, probability in prediction.classes[:3])
        cards.append(Card(prediction.path, first, [*others, prediction.path.name]))
    note = "Each image is shown with its three likeliest classes."
    return gallery_page("Predictions", note, [Row("", cards)])
