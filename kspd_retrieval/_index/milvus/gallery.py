"""Searching the images of a collection that pass a filter."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..._errors import RequestError
from ..._files import box_of, file_of, unicode_forms
from ..catalogue import Gallery, Ranking, first_of_each_label
from ..class_sums import ClassSums
from ..filters import OWN_COLUMNS, Filter
from ..results import Match
from .catalogue import ANY_IMAGE, MilvusCatalogue
from .collection import MAX_K
from .layout import IMAGES, column_tag, has_tag, is_among, item_of, tag

# Under a filter that passes more, a class is scored by all of its images and not only by those that pass.
MOST_SUMMED = 4096
_LEAST_EF, _DEPTH_FOR_LABELS = 128, 64


def _condition_of(only: Filter) -> str:
    tests = []
    for column, names in only.conditions:
        if column in OWN_COLUMNS:
            tags = {tag(column, form) for name in names for form in unicode_forms(name)}
        else:
            tags = {column_tag(column, name) for name in names}
        tests.append(has_tag(tags) if tags else "row < 0")
    return " and ".join(tests)


def _ranking(hits: list[Any], left_out: int) -> Ranking:
    ranking = Ranking([], [])
    for hit in hits:
        item = item_of({**hit["entity"], "row": hit.id})
        if item.row != left_out:
            score = min(1.0, max(-1.0, hit.distance))
            ranking.rows.append(item.row)
            ranking.matches.append(
                Match(item.id, str(file_of(item.file)), score, item.label, item.columns, box=box_of(item.file))
            )
    return ranking


@dataclass(frozen=True)
class MilvusGallery(Gallery):
    """`condition` is in Milvus's language, and empty for all images. `count` of them meet it."""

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

    def _and(self, *conditions: str) -> str:
        return " and ".join([self.condition or ANY_IMAGE, *conditions])

    def holds(self, catalogue: MilvusCatalogue, rows: np.ndarray) -> np.ndarray:
        if not self.condition or not len(rows):
            return np.ones(len(rows), bool)
        records = catalogue.collection.query(IMAGES, self._and(is_among(rows.tolist())), ["row"])
        return np.isin(rows, np.array([record["row"] for record in records], np.int64))

    def class_sums(self, catalogue: MilvusCatalogue, most_classes: int) -> ClassSums | None:
        if not self.condition:
            return catalogue.class_sums() if catalogue.count_classes() <= most_classes else None
        if self.count > MOST_SUMMED:
            return None
        dim = catalogue.settings.dim
        records = catalogue.collection.query(IMAGES, self.condition, ["label", "vector"], dim)
        return ClassSums.of(((record["label"] or None, np.asarray(record["vector"])) for record in records), dim)

    def _hits(self, catalogue: MilvusCatalogue, queries: np.ndarray, condition: str, depth: int) -> list[list[Any]]:
        parameters = {"ef": max(_LEAST_EF, depth)} if self.preset == "hnsw" else {}
        return catalogue.collection.search(queries, condition, depth, parameters)

    def search(
        self,
        catalogue: MilvusCatalogue,
        queries: np.ndarray,
        k: int,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        depth = k + (left_out is not None)
        if min(depth, self.count) > MAX_K:
            raise RequestError(f"Milvus gives a query {MAX_K:,} matches at most. Ask for fewer.")
        depth = min(MAX_K, max(depth, _DEPTH_FOR_LABELS) if one_per_label else depth)
        rankings = []
        for i, hits in enumerate(self._hits(catalogue, queries, self.condition, depth)):
            own_row = -1 if left_out is None else int(left_out[i])
            ranking = _ranking(hits, own_row)
            while one_per_label:
                ranking = ranking.at(first_of_each_label(ranking.matches))
                if len(ranking.rows) >= k or len(hits) < depth:
                    break
                (hits,) = self._hits(catalogue, queries[i : i + 1], self._beyond(ranking), depth)
                more = _ranking(hits, own_row)
                ranking = Ranking(ranking.rows + more.rows, ranking.matches + more.matches)
            rankings.append(Ranking(ranking.rows[:k], ranking.matches[:k]))
        return rankings

    def _beyond(self, ranking: Ranking) -> str:
        """The condition for the images of other classes than these matches'."""
        seen = [tag("id", match.id) if match.label is None else tag("label", match.label) for match in ranking.matches]
        return self._and(f"not {has_tag(seen)}")
