"""Naming the likeliest classes of new images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._console import some, warn
from .._data import View, read_data
from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError
from .._files import StrPath
from .._models import own_model
from .._reports import Card, Row, gallery_page

_LIKELIEST = 5


@dataclass(frozen=True)
class Prediction:
    path: Path
    classes: list[tuple[str, float]]


def predict(source: StrPath, data: Sequence[StrPath], split: str | None, device: str | None) -> list[Prediction]:
    samples, model = [sample for part in data for sample in read_data(part, split).samples], own_model(source)
    if not model.num_classes:
        raise KSPDError(
            f"{source} has no classifier. Index labelled images with `kspd index build`, and "
            "`kspd index query` names an image by its neighbours."
        )
    names = model.classes or [str(number) for number in range(model.num_classes)]

    predictions = []
    runner = Runner.of(model, Processes.launched(device))
    for batch in runner.run_to_cpu([View(sample.path) for sample in samples], ["logits"], "Predicting"):
        for problem in batch.problems:
            warn(f"Skipped an image. {problem}")
        likeliest = batch.tensors["logits"].softmax(1).topk(min(_LIKELIEST, len(names)))
        for position, chances, numbers in zip(batch.positions, *(t.tolist() for t in likeliest), strict=True):
            classes = [(names[number], chance) for number, chance in zip(numbers, chances, strict=True)]
            predictions.append(Prediction(samples[position].path, classes))
    if not predictions:
        raise KSPDError(f"None of the images in {some(data)} could be read. Replace them with sound copies.")
    return predictions


def predictions_page(predictions: Sequence[Prediction]) -> str:
    cards = []
    for prediction in predictions:
        first, *others = (f"{name} {chance:.0%}" for name, chance in prediction.classes[:3])
        cards.append(Card(prediction.path, first, [*others, prediction.path.name]))
    return gallery_page("Predictions", "The three likeliest classes of each image.", [Row("", cards)])
