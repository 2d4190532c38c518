"""The `Gallery` of an index in a folder."""

import json
from dataclasses import dataclass

import numpy as np
import torch

from ..._files import unicode_forms
from ..class_sums import ClassSums
from ..filters import OWN_COLUMNS, Filter
from ..gallery import Gallery, Ranking
from .catalogue import IS_AMONG, FolderCatalogue
from .searcher import Searcher

_META_MATCHES = f"EXISTS (SELECT 1 FROM json_each(meta) WHERE key {IS_AMONG} AND value {IS_AMONG})"


def rows_that_pass(catalogue: FolderCatalogue, only: Filter) -> np.ndarray:
    """Return the sorted rows that pass the filter, however the accents in its texts are encoded."""
    conditions, parameters = [], []
    for column, values in only.conditions:
        if column in OWN_COLUMNS:
            conditions.append(f"{column} {IS_AMONG}")
        else:
            conditions.append(_META_MATCHES)
            parameters.append(json.dumps(unicode_forms(column)))
        parameters.append(json.dumps([form for value in values for form in unicode_forms(value)]))
    return catalogue.rows(" AND ".join(conditions), *parameters)


@dataclass(frozen=True)
class FolderGallery(Gallery):
    """`rows` has the rows that pass the filter, which are searched exactly, or is None for all."""

    searcher: Searcher
    rows: np.ndarray | None = None

    @property
    def is_empty(self) -> bool:
        return self.rows is not None and not len(self.rows)

    @property
    def is_exact(self) -> bool:
        return self.rows is not None or self.searcher.is_exact

    def contains(self, catalogue: FolderCatalogue, rows: np.ndarray) -> np.ndarray:
        if self.rows is None:
            return np.ones(len(rows), bool)
        return np.isin(rows, self.rows)

    def class_sums(self, catalogue: FolderCatalogue, most_classes: int) -> ClassSums | None:
        # The stored sums are those of all images, and format version 1 has none.
        if self.rows is not None or not catalogue.has_latest_format:
            return ClassSums.of(catalogue.labelled_vectors(self.rows), catalogue.settings.dim)
        if catalogue.count_classes() > most_classes:
            return None
        return catalogue.class_sums()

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
    """Return a writer's gallery of all images.

    It does not share the store's searcher, since it has uncommitted rows that readers must not see.
    """
    return FolderGallery(Searcher.of(catalogue, None, torch.device("cpu")))
