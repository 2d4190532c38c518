"""Measuring a model on labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._console import some, warn
from .._data import Sample
from .._distributed import Processes
from .._embedding import Cache, Feed, View
from .._errors import KSPDError
from . import rerank
from .metrics import Reorder, count_positives, require_positives, retrieval_metrics


@dataclass(frozen=True)
class Evaluation:
    """The metrics, and what they were computed from. `predicted` has the classifier's choice for each query."""

    metrics: dict[str, float]
    queries: Sequence[Sample]
    query_vectors: np.ndarray
    gallery: Sequence[Sample]
    gallery_vectors: np.ndarray
    predicted: Sequence[str] | None


def reordering(
    name: str, samples: list[Sample], vectors: np.ndarray, maps: Cache, asked: list[int], held: list[int]
) -> Reorder:
    def reorder(query: int, neighbours: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        rows = [asked[query], *(held[i] for i in neighbours)]
        if name == rerank.EXPANSION:
            scores = rerank.by_expansion(vectors[rows[0]], vectors[rows[1:]])
        else:
            (local,) = maps.get([View(samples[row].path) for row in rows])
            scores = rerank.by_local_descriptors(name, local[0], local[1:], cosines)
        return rerank.reordered(len(neighbours), range(len(neighbours)), scores)

    return reorder


def measure(
    feed: Feed, queries: Sequence[Sample], gallery: Sequence[Sample], reranker: str | None = None
) -> Evaluation:
    """Embed each image once, and rank the gallery for each query. `skipped` counts the unreadable images."""
    rerank.require_reranker(reranker)
    model, classes = feed.model, feed.model.classes
    known = set(classes or ())
    classifies = any(sample.label in known for sample in queries)
    if not classifies:
        require_positives(queries, gallery)
    wanted = list({sample.path: sample for sample in (*queries, *gallery)}.values())
    local = reranker not in (None, rerank.EXPANSION)

    def outputs(maps: list[Tensor]) -> list[Tensor]:
        logits, embeddings = model.from_maps(maps)
        return [embeddings, logits.argmax(1), *([maps[-1]] if local else [])]

    samples, embedded, choices, maps = list[Sample](), list[Tensor](), list[int](), Cache(Processes.single("cpu"))
    for batch in feed.apply(outputs, [View(sample.path) for sample in wanted], "Embedding"):
        for problem in batch.problems:
            warn(f"Left out an image. {problem}")
        samples += (read := [wanted[position] for position in batch.positions])
        embedded.append(batch.tensors[0].cpu())
        choices += batch.tensors[1].tolist()
        if local and read and feed.processes.is_main:
            maps.put([View(sample.path) for sample in read], batch.tensors[2:])
    vectors = torch.cat(embedded).numpy()
    if not np.isfinite(vectors).all():
        raise KSPDError("The model gives embeddings that are not finite. Train it again, at a lower learning rate.")

    rows = {sample.path: row for row, sample in enumerate(samples)}
    queries, gallery = ([sample for sample in part if sample.path in rows] for part in (queries, gallery))
    asked, held = ([rows[sample.path] for sample in part] for part in (queries, gallery))
    predicted = [classes[choices[row]] for row in asked] if classes and classifies else None

    def metrics() -> dict[str, float]:
        right = [name == s.label for name, s in zip(predicted or [], queries, strict=False) if s.label in known]
        found: dict[str, float] = {"top1": sum(right) / len(right)} if right else {}
        if 0 < len(right) < len(queries):
            warn(f"top1 leaves out {len(queries) - len(right):,} images of classes that the model does not know.")
        reorder = reordering(reranker, samples, vectors, maps, asked, held) if reranker else None
        try:
            found |= retrieval_metrics(queries, vectors[asked], gallery, vectors[held], reorder)
        except KSPDError as error:
            if not found:
                raise
            warn(str(error))
        else:
            alone = [s.label or "" for s, n in zip(queries, count_positives(queries, gallery), strict=True) if not n]
            if alone:
                names = some(sorted(set(alone)))
                warn(f"Recall leaves out {len(alone):,} queries, since the gallery has no other image of: {names}.")
        return found | {"skipped": len(wanted) - len(samples)}

    return Evaluation(feed.processes.from_main(metrics), queries, vectors[asked], gallery, vectors[held], predicted)
