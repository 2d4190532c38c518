"""Measuring the model after each epoch. The test split is never used for this."""

from collections.abc import Sequence

import torch

from .._data import Sample, Splits, View, classes_of, has_roles, queries_and_gallery_of
from .._embedding import Outputs, Runner
from .._models import Name
from .._search import can_rank, retrieval_metrics

_TRAINING_IMAGES_PER_CLASS = 4


def _training_images_for_gallery(splits: Splits) -> list[Sample]:
    """The first few training images of each class that occurs in the validation split."""
    room = dict.fromkeys(classes_of(splits.val), _TRAINING_IMAGES_PER_CLASS)
    chosen = []
    for sample in splits.train:
        label = sample.label or ""
        if room.get(label, 0) > 0:
            room[label] -= 1
            chosen.append(sample)
    return chosen


class Validation:
    """Measures top-1 if the classifier knows any validation class, and retrieval otherwise.

    Args:
        classes: The classifier's classes, or None if the model has no classifier.

    Attributes:
        views: The images to encode. The list is empty if nothing can be measured.
    """

    def __init__(self, splits: Splits, classes: Sequence[str] | None) -> None:
        numbers = {name: number for number, name in enumerate(classes or ())}
        # The target -1 marks an image whose class the classifier does not know.
        self._targets = torch.tensor([numbers.get(sample.label or "", -1) for sample in splits.val])
        self._classifies = bool((self._targets >= 0).any())

        self._queries = self._gallery = splits.val
        if has_roles(splits.val):
            self._queries, self._gallery = queries_and_gallery_of(splits.val, [])
        elif not self._classifies:
            self._gallery = [*splits.val, *_training_images_for_gallery(splits)]

        if self._classifies:
            self._samples = list(splits.val)
        elif can_rank(self._queries, self._gallery):
            distinct = {sample.path: sample for sample in (*self._queries, *self._gallery)}
            self._samples = list(distinct.values())
        else:
            self._samples = []
        self.views = [View(sample.path) for sample in self._samples]

    def __call__(self, runner: Runner) -> dict[str, float]:
        """Returns the metrics, and a `score` that ranks the epochs. The result may be empty."""
        if not self.views:
            return {}
        if self._classifies:
            return self._top1(runner)
        return self._retrieval(runner)

    def _encode(self, runner: Runner, output: Name) -> Outputs:
        return Outputs.joined(runner.run_checked(self.views, [output], "Validating"))

    def _top1(self, runner: Runner) -> dict[str, float]:
        outputs = self._encode(runner, "predicted")
        targets = self._targets[outputs.positions]
        is_right = (outputs.tensors["predicted"] == targets)[targets >= 0]
        if not len(is_right):
            return {}
        accuracy = is_right.double().mean().item()
        return {"top1": accuracy, "score": accuracy}

    def _retrieval(self, runner: Runner) -> dict[str, float]:
        outputs = self._encode(runner, "embedding")
        # An image that could not be read has no row, and is left out.
        rows = {self._samples[position].path: row for row, position in enumerate(outputs.positions)}
        queries = [sample for sample in self._queries if sample.path in rows]
        gallery = [sample for sample in self._gallery if sample.path in rows]
        if not can_rank(queries, gallery):
            return {}
        vectors = outputs.tensors["embedding"].nan_to_num().numpy()
        query_vectors = vectors[[rows[sample.path] for sample in queries]]
        gallery_vectors = vectors[[rows[sample.path] for sample in gallery]]
        device = runner.processes.device
        metrics = retrieval_metrics(queries, query_vectors, gallery, gallery_vectors, device=device)
        recall = metrics["recall@1"]
        precision = metrics["map@r"]
        return {"recall@1": recall, "map@r": precision, "score": (recall + precision) / 2}
