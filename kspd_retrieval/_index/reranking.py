"""Applies a re-ranker of `_search.rerank` to one query's matches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._console import warn
from .._data import View
from .._embedding import Runner, join_rows
from .._models import Tensors
from .._search import rerank
from .catalogue import Catalogue
from .gallery import Ranking


def _reordered(ranking: Ranking, positions: Sequence[int], scores: np.ndarray) -> Ranking:
    """Give the matches at `positions` these re-ranking scores, and sort them among themselves."""
    matches = list(ranking.matches)
    for i, score in zip(positions, scores.tolist(), strict=True):
        matches[i] = replace(matches[i], rerank_score=score)
    return Ranking(ranking.rows, matches).at(rerank.reordered(len(matches), positions, scores))


def by_vectors(catalogue: Catalogue, name: str, query: np.ndarray, ranking: Ranking) -> Ranking:
    """Re-rank with the re-ranker `name`, which needs only the stored vectors. `query` is (dim,)."""
    rows = ranking.rows
    if name == "reciprocal":
        # Its cost grows with the cube of the number of candidates, so a large k does not add any.
        rows = rows[: rerank.depth_of(name)]
    scores = rerank.BY_VECTORS[name](query, catalogue.vectors_in_order(np.array(rows)))
    return _reordered(ranking, range(len(rows)), scores)


def by_images(catalogue: Catalogue, runner: Runner, name: str, query: Tensors, ranking: Ranking) -> Ranking:
    """Re-rank by local descriptors, for which each match's image is read and encoded again.

    `query` has the backbone's outputs for the query, as a batch of one.
    """
    views = [View(picture) for picture in catalogue.pictures_of(ranking.matches)]
    candidates = runner.collect(views, runner.encoder.maps, "Re-ranking")
    for problem in candidates.problems:
        warn(f"{problem} This match is not re-ranked, and keeps its rank.")
    if not candidates.positions:
        return ranking
    cosines = np.array([ranking.matches[i].score for i in candidates.positions])
    scores = rerank.by_local_descriptors(name, join_rows([query, candidates.tensors]), cosines)
    return _reordered(ranking, candidates.positions, scores)
