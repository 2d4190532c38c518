"""The `Gallery` of an index in Milvus."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..._errors import RequestError
from ..._files import box_of, file_of, unicode_forms
from ..class_sums import ClassSums
from ..filters import OWN_COLUMNS, Filter
from ..gallery import Gallery, Ranking
from ..results import Match
from .catalogue import ANY_IMAGE, MilvusCatalogue
from .collection import MAX_K
from .layout import IMAGES, column_tag, has_tag, is_among, item_of, tag

# If more images than this pass a filter, they are not read to compute their class sums. A class is
# then scored by all of its images, and not only by those that pass.
MOST_SUMMED = 4096
_MIN_EF = 128  # HNSW's search width.
_MIN_DEPTH_FOR_LABELS = 64  # With `one_per_label`, each call fetches at least this many hits.
_NO_IMAGE = "row < 0"


def _condition_of(only: Filter) -> str:
    """Translate a filter into a filter expression of Milvus."""
    conditions = []
    for column, values in only.conditions:
        if column in OWN_COLUMNS:
            tags = {tag(column, form) for value in values for form in unicode_forms(value)}
        else:
            tags = {column_tag(column, value) for value in values}
        conditions.append(has_tag(tags) if tags else _NO_IMAGE)
    return " and ".join(conditions)


def _ranking(hits: list[Any], left_out: int) -> Ranking:
    """Turn one query's hits from pymilvus into matches, without the row `left_out`."""
    ranking = Ranking([], [])
    for hit in hits:
        item = item_of({**hit["entity"], "row": hit.id})
        if item.row == left_out:
            continue
        file = item.file
        path = str(file_of(file))
        score = min(1.0, max(-1.0, hit.distance))
        match = Match(item.id, path, score, item.label, item.columns, box=box_of(file))
        ranking.rows.append(item.row)
        ranking.matches.append(match)
    return ranking


@dataclass(frozen=True)
class MilvusGallery(Gallery):
    """The images that meet a condition.

    Attributes:
        condition: A filter expression of Milvus. It is empty for all images.
        count: How many images meet it.
    """

    condition: str
    count: int
    preset: str

    @classmethod
    def of(cls, catalogue: MilvusCatalogue, only: Filter | None = None) -> Self:
        settings = catalogue.settings
        if only is None:
            return cls("", settings.count, settings.preset)
        condition = _condition_of(only)
        return cls(condition, catalogue.collection.count(IMAGES, condition), settings.preset)

    @property
    def is_empty(self) -> bool:
        return not self.count

    @property
    def is_exact(self) -> bool:
        return self.preset == "exact"

    def _narrowed_by(self, condition: str) -> str:
        return f"{self.condition or ANY_IMAGE} and {condition}"

    def contains(self, catalogue: MilvusCatalogue, rows: np.ndarray) -> np.ndarray:
        if not self.condition or not len(rows):
            return np.ones(len(rows), bool)
        condition = self._narrowed_by(is_among(rows.tolist()))
        records = catalogue.collection.query(IMAGES, condition, ["row"])
        return np.isin(rows, np.array([record["row"] for record in records], np.int64))

    def class_sums(self, catalogue: MilvusCatalogue, most_classes: int) -> ClassSums | None:
        if not self.condition:
            if catalogue.count_classes() > most_classes:
                return None
            return catalogue.class_sums()
        if self.count > MOST_SUMMED:
            return None
        dim = catalogue.settings.dim
        records = catalogue.collection.query(IMAGES, self.condition, ["label", "vector"], dim)
        images = ((record["label"] or None, np.asarray(record["vector"])) for record in records)
        return ClassSums.of(images, dim)

    def _hits(self, catalogue: MilvusCatalogue, queries: np.ndarray, condition: str, depth: int) -> list[list[Any]]:
        parameters = {}
        if self.preset == "hnsw":
            parameters["ef"] = max(_MIN_EF, depth)
        return catalogue.collection.search(queries, condition, depth, parameters)

    def search(
        self,
        catalogue: MilvusCatalogue,
        queries: np.ndarray,
        k: int,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        depth = k if left_out is None else k + 1
        if min(depth, self.count) > MAX_K:
            raise RequestError(f"Milvus gives a query {MAX_K:,} matches at most. Ask for fewer.")
        if one_per_label:
            depth = max(depth, _MIN_DEPTH_FOR_LABELS)
        depth = min(depth, MAX_K)

        rankings = []
        for i, hits in enumerate(self._hits(catalogue, queries, self.condition, depth)):
            own_row = -1 if left_out is None else int(left_out[i])
            ranking = _ranking(hits, own_row)
            if one_per_label:
                ranking = ranking.best_of_each_label()
                # Search among the other labels, until there are k or Milvus has no more hits.
                while len(ranking.rows) < k and len(hits) >= depth:
                    condition = self._other_labels_than(ranking)
                    (hits,) = self._hits(catalogue, queries[i : i + 1], condition, depth)
                    more = _ranking(hits, own_row)
                    ranking = Ranking(ranking.rows + more.rows, ranking.matches + more.matches)
                    ranking = ranking.best_of_each_label()
            rankings.append(ranking.top(k))
        return rankings

    def _other_labels_than(self, ranking: Ranking) -> str:
        """Return the condition that excludes these matches, and all images with their labels."""
        seen = []
        for match in ranking.matches:
            if match.label is None:
                seen.append(tag("id", match.id))
            else:
                seen.append(tag("label", match.label))
        return self._narrowed_by(f"not {has_tag(seen)}")
