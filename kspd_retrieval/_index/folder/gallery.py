"""The images of a folder's index that pass a filter."""

import json
from dataclasses import dataclass

import numpy as np
import torch

from ..._files import unicode_forms
from ..catalogue import Gallery, Ranking
from ..class_sums import ClassSums
from ..filters import OWN_COLUMNS, Filter
from .catalogue import IS_AMONG, FolderCatalogue
from .searcher import Searcher


def rows_that_pass(catalogue: FolderCatalogue, only: Filter) -> np.ndarray:
    tests, values = [], []
    for column, names in only.conditions:
        if column in OWN_COLUMNS:
            tests.append(f"{column} {IS_AMONG}")
        else:
            tests.append(f"EXISTS (SELECT 1 FROM json_each(meta) WHERE key {IS_AMONG} AND value {IS_AMONG})")
            values.append(json.dumps(unicode_forms(column)))
        values.append(json.dumps([form for name in names for form in unicode_forms(name)]))
    return catalogue.rows(" AND ".join(tests), *values)


@dataclass(frozen=True)
class FolderGallery(Gallery):
    """`rows` is None for all. Any others are searched exactly."""

    searcher: Searcher
    rows: np.ndarray | None = None

    @property
    def is_empty(self) -> bool:
        return self.rows is not None and not len(self.rows)

    @property
    def is_exact(self) -> bool:
        return self.rows is not None or self.searcher.is_exact

    def holds(self, catalogue: FolderCatalogue, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows), bool) if self.rows is None else np.isin(rows, self.rows)

    def class_sums(self, catalogue: FolderCatalogue, most_classes: int) -> ClassSums | None:
        if self.rows is not None or not catalogue.is_current:
            return ClassSums.of(catalogue.labelled_vectors(self.rows), catalogue.settings.dim)
        return catalogue.class_sums() if catalogue.count_classes() <= most_classes else None

    def search(
        self,
        catalogue: FolderCatalogue,
        queries: np.ndarray,
        k: int,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        return self.searcher.search(catalogue, queries, k, self.rows, one_per_label, left_out)


def whole_gallery(catalogue: FolderCatalogue) -> FolderGallery:
    """For a writer, who sees rows that no reader may."""
    return FolderGallery(Searcher.of(catalogue, None, torch.device("cpu")))
