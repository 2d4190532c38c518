"""The figures after each epoch, from the validation split alone."""

from collections import Counter
from collections.abc import Sequence

import torch

from .._data import Splits, View
from .._embedding import Outputs, Runner
from .._models import Name
from .._search import count_positives, retrieval_metrics

_GALLERY_FOR_A_CLASS = 4


class Validation:
    """Top-1 where the classifier knows the classes, and retrieval otherwise. `views` is empty if neither can be."""

    def __init__(self, splits: Splits, classes: Sequence[str] | None) -> None:
        numbers = {name: number for number, name in enumerate(classes or ())}
        self._targets = torch.tensor([numbers.get(sample.label or "", -1) for sample in splits.val])
        self._classifies = bool((self._targets >= 0).any())
        self._samples = list(splits.val)  # The queries, and then the rest of the gallery.
        if not self._classifies:
            room = Counter(dict.fromkeys((sample.label for sample in splits.val), _GALLERY_FOR_A_CLASS))
            for sample in splits.train:
                if room[sample.label] > 0:
                    room[sample.label] -= 1
                    self._samples.append(sample)
        usable = self._classifies or count_positives(splits.val, self._samples).any()
        self.views = [View(sample.path) for sample in self._samples] if usable else []

    def __call__(self, runner: Runner) -> dict[str, float]:
        """The result's `score` ranks the epochs."""
        if not self.views:
            return {}
        outputs: list[Name] = ["predicted"] if self._classifies else ["embedding"]
        found = Outputs.joined(runner.run_checked(self.views, outputs, "Validating"))
        if self._classifies:
            targets = self._targets[found.positions]
            right = (found.tensors["predicted"] == targets)[targets >= 0]
            return dict.fromkeys(("top1", "score"), right.double().mean().item()) if len(right) else {}

        gallery = [self._samples[position] for position in found.positions]
        queries = gallery[: sum(position < len(self._targets) for position in found.positions)]
        if not count_positives(queries, gallery).any():
            return {}
        vectors = found.tensors["embedding"].nan_to_num().numpy()
        metrics = retrieval_metrics(queries, vectors[: len(queries)], gallery, vectors, device=runner.processes.device)
        recall, precision = metrics["recall@1"], metrics["map@r"]
        return {"recall@1": recall, "map@r": precision, "score": (recall + precision) / 2}
