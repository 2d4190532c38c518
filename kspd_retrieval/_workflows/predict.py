"""Naming the likeliest classes of new images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from .._console import some, warn
from .._data import read_data
from .._distributed import Processes
from .._embedding import Feed, View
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

    def likeliest(maps: list[Tensor]) -> Sequence[Tensor]:
        return model.from_maps(maps)[0].softmax(1).topk(min(_LIKELIEST, len(names)))

    predictions = []
    feed = Feed(model, Processes.launched(device))
    for batch in feed.apply(likeliest, [View(sample.path) for sample in samples], "Predicting"):
        for problem in batch.problems:
            warn(f"Skipped an image. {problem}")
        for position, chances, numbers in zip(batch.positions, *(t.tolist() for t in batch.tensors), strict=True):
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
