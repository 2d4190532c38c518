"""Measuring a model on labelled images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._console import progress, some, warn
from .._data import Batch, Sample, View
from .._distributed import Processes
from .._embedding import Cache, Runner
from .._errors import KSPDError
from .._models import Name
from . import rerank
from .metrics import KEPT_MATCHES, Ranking, Reorder, rank, require_positives

_QUERIES_AT_ONCE = 128


@dataclass(frozen=True)
class Evaluation:
    """The metrics, and what they were computed from.

    Attributes:
        matches, outcomes: See `Ranking`.
        predicted: The classifier's choice for each query.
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
    """The images that could be read, with a row of `vectors` and `choices` for each. `maps` is the main process's."""

    rows: dict[View, int]
    vectors: np.ndarray
    choices: np.ndarray
    maps: Cache

    def among(self, samples: Sequence[Sample]) -> tuple[list[Sample], np.ndarray]:
        """Those of the samples that were read, and their rows."""
        read = [sample for sample in samples if View(sample.path) in self.rows]
        return read, np.array([self.rows[View(sample.path)] for sample in read], int)

    def joined_by(self, stored: Mapping[Path, np.ndarray]) -> "Embedded":
        """With those of the stored images that it lacks."""
        paths = [path for path in stored if View(path) not in self.rows]
        rows = self.rows | {View(path): row for row, path in enumerate(paths, len(self.rows))}
        return Embedded(rows, np.vstack([self.vectors, *(stored[path] for path in paths)]), self.choices, self.maps)

    def vectors_at(self, rows: np.ndarray) -> np.ndarray:
        """Without a copy where the rows follow each other, as they usually do."""
        if len(rows) and (np.diff(rows) == 1).all():
            return self.vectors[rows[0] : rows[-1] + 1]
        return self.vectors[rows]


def embed_once(runner: Runner, samples: Sequence[Sample], with_maps: bool) -> Embedded:
    """A file that is listed twice is embedded once."""
    views = list(dict.fromkeys(View(sample.path) for sample in samples))
    vectors = np.empty((len(views), runner.model.embedding_size), np.float32)
    choices, rows, maps = np.zeros(len(views), int), dict[View, int](), Cache(Processes.single("cpu"))
    kept = runner.encoder.maps if with_maps else ()
    outputs: list[Name] = ["embedding", "predicted", *kept]
    for batch in runner.run_to_cpu(views, outputs, "Embedding"):
        for problem in batch.problems:
            warn(f"Left out an image. {problem}")
        read = [views[position] for position in batch.positions]
        place = slice(len(rows), len(rows) + len(read))
        vectors[place] = batch.tensors["embedding"].numpy()
        choices[place] = batch.tensors["predicted"].numpy()
        rows |= {view: row for row, view in enumerate(read, len(rows))}
        if with_maps and read and runner.processes.is_main:
            maps.put(read, Batch({name: batch.tensors[name] for name in kept}, []))
    if not np.isfinite(vectors[: len(rows)]).all():
        raise KSPDError("The model gives embeddings that are not finite. Train it again, at a lower learning rate.")
    return Embedded(rows, vectors[: len(rows)], choices[: len(rows)], maps)


def reordering(name: str, embedded: Embedded, asked: np.ndarray, held: np.ndarray) -> Reorder:
    """The re-ranker `name`, for queries and a gallery at the rows `asked` and `held`."""
    views, vectors = list(embedded.rows), embedded.vectors

    def by_vectors(queries: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        parts = [slice(start, start + _QUERIES_AT_ONCE) for start in range(0, len(queries), _QUERIES_AT_ONCE)]
        scores = [rerank.BY_VECTORS[name](vectors[asked[queries[p]]], vectors[held[neighbours[p]]]) for p in parts]
        return np.argsort(-np.concatenate(scores), axis=1, kind="stable")

    def by_images(queries: np.ndarray, neighbours: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        scores = np.empty_like(cosines)
        # One query at a time: comparing its map with its candidates' is already a large batch.
        for i in progress(range(len(queries)), "Re-ranking"):
            rows = [asked[queries[i]], *held[neighbours[i]]]
            found = embedded.maps.get([views[row] for row in rows]).tensors
            scores[i] = rerank.by_local_descriptors(name, found, cosines[i])
        return np.argsort(-scores, axis=1, kind="stable")

    return Reorder(rerank.depth_of(name), by_images if rerank.is_local(name) else by_vectors)


def _named_rightly(queries: Sequence[Sample], predicted: Sequence[str], known: set[str]) -> dict[str, np.ndarray]:
    """The outcomes of top-1, if any query is of a known class."""
    counted = np.array([query.label in known for query in queries], bool)
    if not counted.any():
        return {}
    if not counted.all():
        warn(f"top1 leaves out {(~counted).sum():,} images of classes that the model does not know.")
    right = [name == query.label for name, query in zip(predicted, queries, strict=True)]
    return {"top1": np.where(counted, right, np.nan)}


def measure(
    runner: Runner,
    queries: Sequence[Sample],
    gallery: Sequence[Sample],
    reranker: str | None = None,
    stored: Mapping[Path, np.ndarray] | None = None,
) -> Evaluation:
    """Embed each image once, and rank the gallery for each query. `skipped` counts the unreadable images.

    `stored` has the gallery's vectors, where they are at hand.
    """
    rerank.require_reranker(reranker)
    classes = runner.model.classes or []
    known = set(classes)
    classifies = any(sample.label in known for sample in queries)
    if not classifies:
        require_positives(queries, gallery)
    samples = [*queries, *gallery]
    if stored and not rerank.is_local(reranker):
        embedded = embed_once(runner, queries, with_maps=False).joined_by(stored)
    else:
        embedded = embed_once(runner, samples, with_maps=rerank.is_local(reranker))
    (queries, asked), (gallery, held) = embedded.among(queries), embedded.among(gallery)
    query_vectors, gallery_vectors = embedded.vectors_at(asked), embedded.vectors_at(held)
    predicted = [classes[choice] for choice in embedded.choices[asked]] if classifies else None
    named = _named_rightly(queries, predicted, known) if predicted else {}
    top1 = {name: float(np.nanmean(right)) for name, right in named.items()}

    def ranked() -> Ranking:
        reorder = reordering(reranker, embedded, asked, held) if reranker else None
        try:
            ranking = rank(queries, query_vectors, gallery, gallery_vectors, reorder, runner.processes.device)
        except KSPDError as error:
            if not top1:
                raise
            warn(str(error))
            return Ranking({}, np.full((len(queries), KEPT_MATCHES), -1), {})
        if alone := [queries[i].label or "" for i in np.flatnonzero(ranking.matches[:, 0] < 0)]:
            names = some(sorted(set(alone)))
            warn(f"Recall leaves out {len(alone):,} queries, since the gallery has no other image of: {names}.")
        return ranking

    ranking = runner.processes.from_main(ranked)
    metrics = top1 | ranking.metrics | {"skipped": len({sample.path for sample in samples}) - len(embedded.rows)}
    outcomes = named | ranking.outcomes
    return Evaluation(metrics, queries, query_vectors, gallery, gallery_vectors, ranking.matches, predicted, outcomes)
