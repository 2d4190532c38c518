"""Measures a model on labelled images: embeds them, ranks the gallery, and computes metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from .._console import progress, some, warn
from .._data import Batch, Sample, View
from .._distributed import Processes
from .._embedding import Cache, Runner
from .._errors import KSPDError
from .._models import Name
from . import rerank
from .metrics import KEPT_MATCHES, Ranking, Reorder, can_rank, rank, require_positives
from .verification import WEIGHT_OF_SUPPORT, support_from_files

_QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class Evaluation:
    """The metrics, and what they were computed from.

    Attributes:
        queries, gallery: The images that could be read, in the order of their vectors' rows.
        matches, outcomes: See `Ranking`.
        predicted: The classifier's class for each query, or None if it knows none of their classes.
    """

    metrics: dict[str, float]
    queries: Sequence[Sample]
    query_vectors: np.ndarray
    gallery: Sequence[Sample]
    gallery_vectors: np.ndarray
    matches: np.ndarray
    predicted: Sequence[str] | None
    outcomes: dict[str, np.ndarray]


@dataclass(frozen=True)
class Embedded:
    """The model's outputs for the images that could be read.

    Attributes:
        rows: Each image's row in `vectors` and `choices`.
        vectors: The embeddings, of shape (images, dim).
        choices: The number of the class that the classifier predicts, of shape (images,).
        maps: The feature maps, if they were asked for. Only the main process keeps them.
    """

    rows: dict[View, int]
    vectors: np.ndarray
    choices: np.ndarray
    maps: Cache

    def among(self, samples: Sequence[Sample]) -> tuple[list[Sample], np.ndarray]:
        """Return those of the samples that could be read, and their rows."""
        read = [sample for sample in samples if View(sample.path) in self.rows]
        return read, np.array([self.rows[View(sample.path)] for sample in read], int)

    def joined_by(self, stored: Mapping[Path, np.ndarray]) -> "Embedded":
        """Return a copy that also has these stored embeddings. They get no choices and no maps."""
        paths = [path for path in stored if View(path) not in self.rows]
        new_rows = {View(path): row for row, path in enumerate(paths, len(self.rows))}
        vectors = np.vstack([self.vectors, *(stored[path] for path in paths)])
        return Embedded(self.rows | new_rows, vectors, self.choices, self.maps)

    def vectors_at(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors at these rows. Consecutive rows, the usual case, are not copied."""
        if len(rows) and (np.diff(rows) == 1).all():
            return self.vectors[rows[0] : rows[-1] + 1]
        return self.vectors[rows]


def embed_once(runner: Runner, samples: Sequence[Sample], with_maps: bool) -> Embedded:
    """Embed each distinct image. One that cannot be read is left out, with a warning."""
    views = list(dict.fromkeys(View(sample.path) for sample in samples))
    rows: dict[View, int] = {}
    vectors = np.empty((len(views), runner.model.embedding_size), np.float32)
    choices = np.zeros(len(views), int)
    maps = Cache(Processes.single("cpu"))
    map_names = runner.encoder.maps if with_maps else ()
    outputs: list[Name] = ["embedding", "predicted", *map_names]
    for batch in runner.run_to_cpu(views, outputs, "Embedding"):
        for problem in batch.problems:
            warn(f"Left out an image. {problem}")
        read = [views[position] for position in batch.positions]
        new_rows = slice(len(rows), len(rows) + len(read))
        vectors[new_rows] = batch.tensors["embedding"].numpy()
        choices[new_rows] = batch.tensors["predicted"].numpy()
        rows |= {view: row for row, view in enumerate(read, len(rows))}
        if with_maps and read and runner.processes.is_main:
            maps.put(read, Batch({name: batch.tensors[name] for name in map_names}, []))
    if not np.isfinite(vectors[: len(rows)]).all():
        raise KSPDError("The model returns embeddings that are not finite. Train it again, at a lower learning rate.")
    return Embedded(rows, vectors[: len(rows)], choices[: len(rows)], maps)


def reordering(
    name: str,
    embedded: Embedded,
    query_rows: np.ndarray,
    gallery_rows: np.ndarray,
) -> Reorder:
    """Return the re-ranker `name`, for the queries and the gallery at these rows of `embedded`."""
    views = list(embedded.rows)

    def by_vectors(queries: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        scores = []
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            block = slice(start, start + _QUERIES_AT_ONCE)
            query_vectors = embedded.vectors[query_rows[queries[block]]]
            candidates = embedded.vectors[gallery_rows[neighbours[block]]]
            scores.append(rerank.BY_VECTORS[name](query_vectors, candidates))
        return np.argsort(-np.concatenate(scores), axis=1, kind="stable")

    def by_maps(queries: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        scores = np.empty_like(cosines)
        # One query at a time: comparing its map with its candidates' is already a large batch.
        for i in progress(range(len(queries)), "Re-ranking"):
            rows = [query_rows[queries[i]], *gallery_rows[neighbours[i]]]
            maps = embedded.maps.get([views[row] for row in rows]).tensors
            scores[i] = rerank.by_local_descriptors(name, maps, cosines[i])
        return np.argsort(-scores, axis=1, kind="stable")

    def by_keypoints(queries: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        scores = cosines.copy()
        for i in progress(range(len(queries)), "Re-ranking"):
            query, *candidates = (files[row] for row in [query_rows[queries[i]], *gallery_rows[neighbours[i]]])
            scores[i] += WEIGHT_OF_SUPPORT * support(query, candidates)
        return np.argsort(-scores, axis=1, kind="stable")

    if name == rerank.KEYPOINTS:
        files, support = [cast("Path", view.source) for view in views], support_from_files()
        return Reorder(rerank.depth_of(name), by_keypoints)
    return Reorder(rerank.depth_of(name), by_maps if rerank.is_local(name) else by_vectors)


def _top1_outcomes(
    queries: Sequence[Sample],
    predicted: Sequence[str],
    known: set[str],
) -> dict[str, np.ndarray]:
    """Return, under "top1", whether each query was classified correctly.

    A query whose class is not `known` gets NaN. If that is true of all, the result is empty.
    """
    counted = np.array([query.label in known for query in queries], bool)
    if not counted.any():
        return {}
    if not counted.all():
        left_out = (~counted).sum()
        warn(f"top1 leaves out {left_out:,} images of classes that the model does not know.")
    correct = [name == query.label for name, query in zip(predicted, queries, strict=True)]
    return {"top1": np.where(counted, correct, np.nan)}


def _warn_of_uncounted(queries: Sequence[Sample], ranking: Ranking) -> None:
    uncounted = np.flatnonzero(ranking.matches[:, 0] < 0).tolist()
    if uncounted:
        labels = sorted({queries[i].label or "" for i in uncounted})
        warn(
            f"Recall leaves out {len(uncounted):,} queries, "
            f"since the gallery has no other image of their classes: {some(labels)}."
        )


def _unranked(queries: Sequence[Sample]) -> Ranking:
    return Ranking({}, np.full((len(queries), KEPT_MATCHES), -1), {})


def evaluation_of(
    queries: Sequence[Sample],
    query_vectors: np.ndarray,
    gallery: Sequence[Sample],
    gallery_vectors: np.ndarray,
    predicted: Sequence[str] | None,
) -> Evaluation:
    """Measure vectors that are already computed. Only the queries whose class the gallery has are counted."""
    ranking = (
        rank(queries, query_vectors, gallery, gallery_vectors) if can_rank(queries, gallery) else _unranked(queries)
    )
    outcomes, is_counted = dict(ranking.outcomes), ranking.matches[:, 0] >= 0
    if predicted and is_counted.any():
        is_right = [name == query.label for name, query in zip(predicted, queries, strict=True)]
        outcomes = {"top1": np.where(is_counted, is_right, np.nan)} | outcomes
    metrics = {name: float(np.nanmean(values)) for name, values in outcomes.items()} | ranking.metrics
    return Evaluation(metrics, queries, query_vectors, gallery, gallery_vectors, ranking.matches, predicted, outcomes)


def measure(
    runner: Runner,
    queries: Sequence[Sample],
    gallery: Sequence[Sample],
    reranker: str | None = None,
    stored: Mapping[Path, np.ndarray] | None = None,
) -> Evaluation:
    """Embed each image once, and rank the gallery for each query.

    The metrics are those of `rank`, `top1` if the classifier knows some of the queries' classes,
    and `skipped`, the number of images that could not be read.

    Args:
        reranker: The name of a re-ranker to apply to each query's first matches.
        stored: The gallery's embeddings by path, if an index already has them.
    """
    rerank.require_reranker(reranker)
    classes = runner.model.classes or []
    known = set(classes)
    classifies = any(sample.label in known for sample in queries)
    if not classifies:
        require_positives(queries, gallery)  # Fail before the slow part if there is no metric.

    samples = [*queries, *gallery]
    needs_maps = rerank.is_local(reranker)
    if stored and not needs_maps:
        unknown = [sample for sample in gallery if sample.path not in stored]
        embedded = embed_once(runner, [*queries, *unknown], with_maps=False).joined_by(stored)
    else:
        embedded = embed_once(runner, samples, with_maps=needs_maps)
    queries, query_rows = embedded.among(queries)
    gallery, gallery_rows = embedded.among(gallery)
    query_vectors = embedded.vectors_at(query_rows)
    gallery_vectors = embedded.vectors_at(gallery_rows)

    predicted = None
    top1_outcomes = {}
    if classifies:
        predicted = [classes[choice] for choice in embedded.choices[query_rows]]
        top1_outcomes = _top1_outcomes(queries, predicted, known)
    top1 = {name: float(np.nanmean(correct)) for name, correct in top1_outcomes.items()}

    def ranked() -> Ranking:
        reorder = reordering(reranker, embedded, query_rows, gallery_rows) if reranker else None
        device = runner.processes.device
        try:
            ranking = rank(queries, query_vectors, gallery, gallery_vectors, reorder, device)
        except KSPDError as error:
            if not top1:
                raise
            warn(str(error))  # There is still top-1 to report.
            return _unranked(queries)
        _warn_of_uncounted(queries, ranking)
        return ranking

    ranking = runner.processes.from_main(ranked)
    skipped = len({sample.path for sample in samples}) - len(embedded.rows)
    return Evaluation(
        metrics=top1 | ranking.metrics | {"skipped": skipped},
        queries=queries,
        query_vectors=query_vectors,
        gallery=gallery,
        gallery_vectors=gallery_vectors,
        matches=ranking.matches,
        predicted=predicted,
        outcomes=top1_outcomes | ranking.outcomes,
    )
