"""The figures after each epoch, from the validation split alone."""

from collections import Counter
from collections.abc import Sequence

import torch

from .._data import Splits, View, classes_of, has_roles, queries_and_gallery_of
from .._embedding import Outputs, Runner
from .._models import Name
from .._search import can_rank, retrieval_metrics

_GALLERY_FOR_A_CLASS = 4


class Validation:
    """Top-1 where the classifier knows the classes, and retrieval otherwise. `views` is empty if neither can be."""

    def __init__(self, splits: Splits, classes: Sequence[str] | None) -> None:
        numbers = {name: number for number, name in enumerate(classes or ())}
        self._targets = torch.tensor([numbers.get(sample.label or "", -1) for sample in splits.val])
        self._classifies = bool((self._targets >= 0).any())
        self._queries = self._gallery = list(splits.val)
        if has_roles(splits.val):
            self._queries, self._gallery = map(list, queries_and_gallery_of(splits.val, []))
        elif not self._classifies:
            room, self._gallery = Counter(dict.fromkeys(classes_of(splits.val), _GALLERY_FOR_A_CLASS)), list(splits.val)
            for sample in splits.train:
                if room[sample.label or ""] > 0:
                    room[sample.label or ""] -= 1
                    self._gallery.append(sample)
        ranked = {sample.path: sample for sample in (*self._queries, *self._gallery)}
        self._samples = list(splits.val if self._classifies else ranked.values())
        usable = self._classifies or can_rank(self._queries, self._gallery)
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

        rows = {self._samples[position].path: row for row, position in enumerate(found.positions)}
        queries, gallery = ([s for s in samples if s.path in rows] for samples in (self._queries, self._gallery))
        if not can_rank(queries, gallery):
            return {}
        vectors = found.tensors["embedding"].nan_to_num().numpy()
        asked, held = (vectors[[rows[sample.path] for sample in samples]] for samples in (queries, gallery))
        metrics = retrieval_metrics(queries, asked, gallery, held, device=runner.processes.device)
        recall, precision = metrics["recall@1"], metrics["map@r"]
        return {"recall@1": recall, "map@r": precision, "score": (recall + precision) / 2}
