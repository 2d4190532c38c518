"""From first results to re-ranked ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .._console import warn
from .._data import View
from .._embedding import Runner, join_rows
from .._models import Tensors
from .._search import rerank
from .catalogue import Catalogue, Ranking


def _with_scores(ranking: Ranking, scored: Sequence[int], scores: np.ndarray) -> Ranking:
    matches = list(ranking.matches)
    for i, score in zip(scored, scores.tolist(), strict=True):
        matches[i] = replace(matches[i], rerank_score=score)
    return Ranking(ranking.rows, matches).at(rerank.reordered(len(matches), scored, scores))


def by_vectors(catalogue: Catalogue, name: str, query: np.ndarray, ranking: Ranking) -> Ranking:
    # The work for reciprocal neighbours grows with the cube of their number, so a large k does not deepen them.
    rows = np.array(ranking.rows[: rerank.depth_of(name)] if name == "reciprocal" else ranking.rows)
    scores = rerank.BY_VECTORS[name](query, catalogue.vectors_in_order(rows))
    return _with_scores(ranking, range(len(rows)), scores)


def by_images(catalogue: Catalogue, runner: Runner, name: str, query: Tensors, ranking: Ranking) -> Ranking:
    """`query` has the backbone's outputs, as a batch of one."""
    views = [View(picture) for picture in catalogue.pictures_of(ranking.matches)]
    candidates = runner.collect(views, runner.encoder.maps, "Re-ranking")
    for problem in candidates.problems:
        warn(f"{problem} It keeps its first-stage rank.")
    if not candidates.positions:
        return ranking
    cosines = np.array([ranking.matches[i].score for i in candidates.positions])
    scores = rerank.by_local_descriptors(name, join_rows([query, candidates.tensors]), cosines)
    return _with_scores(ranking, candidates.positions, scores)
