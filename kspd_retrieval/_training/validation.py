"""The figures after each epoch, from the validation split alone."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._data import Splits
from .._embedding import View
from .._search import count_positives, retrieval_metrics

_GALLERY_FOR_A_CLASS = 4


class Validation:
    """Top-1 where the classifier knows the classes, and retrieval otherwise. `views` is empty if neither can be."""

    def __init__(self, splits: Splits, classes: Sequence[str] | None) -> None:
        numbers = {name: number for number, name in enumerate(classes or ())}
        self._targets = [numbers.get(sample.label or "", -1) for sample in splits.val]
        self._classifies = any(target >= 0 for target in self._targets)
        self._queries, self._samples = list(splits.val), list(splits.val)
        if not self._classifies:
            room = Counter(dict.fromkeys((sample.label for sample in splits.val), _GALLERY_FOR_A_CLASS))
            for sample in splits.train:
                if room[sample.label] > 0:
                    room[sample.label] -= 1
                    self._samples.append(sample)
        usable = self._classifies or count_positives(self._queries, self._samples).any()
        self.views = [View(sample.path) for sample in self._samples] if usable else []

    def __call__(self, run: Callable[[Sequence[View]], Sequence[Tensor]]) -> dict[str, float]:
        """`run` gives the views' embeddings and predicted classes. The result's `score` ranks the epochs."""
        if not self.views:
            return {}
        embeddings, predicted = run(self.views)
        if self._classifies:
            targets = torch.tensor(self._targets)
            top1 = (predicted == targets)[targets >= 0].double().mean().item()
            return {"top1": top1, "score": top1}
        vectors = embeddings.nan_to_num().numpy()
        found = retrieval_metrics(self._queries, vectors[: len(self._queries)], self._samples, vectors)
        return {
            "recall@1": found["recall@1"],
            "map@r": found["map@r"],
            "score": (found["recall@1"] + found["map@r"]) / 2,
        }
