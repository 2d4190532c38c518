"""What a run's report shows: its mistakes, and where its classes lie."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from .._data import Sample
from .._embedding import Feed, View, collect, some_of
from .._pooling import unit
from .._reports import Card, Row, RunReport
from .._search import Evaluation, nearest

_ROWS = 5
_PLOTTED_CLASSES, _PLOTTED_IMAGES, _PLOTTED_POSITIONS = 6, 12, 16


def _card(sample: Sample, *lines: str, is_query: bool = False) -> Card:
    return Card(sample.path, sample.label or "", [*lines, sample.path.name], is_query)


def _mistakes(evaluation: Evaluation) -> tuple[list[Row], list[Row]]:
    """The commonest confusions, and the queries that a wrong class wins by the most."""
    queries, gallery = evaluation.queries, evaluation.gallery
    members = defaultdict(list)
    for i, sample in enumerate(gallery):
        members[sample.label].append(i)
    confusions, misses = defaultdict(list), []
    found = zip(
        queries,
        evaluation.query_vectors,
        *nearest(evaluation.query_vectors, evaluation.gallery_vectors, 5),
        strict=True,
    )
    for i, (query, vector, scores, rows) in enumerate(found):
        others = [
            (gallery[row], score) for row, score in zip(rows, scores, strict=True) if gallery[row].path != query.path
        ]
        guess = evaluation.predicted[i] if evaluation.predicted else others[0][0].label
        if guess != query.label:
            confusions[query.label, guess].append(query)
        if others[0][0].label != query.label:
            own = [row for row in members[query.label] if gallery[row].path != query.path]
            if own:
                cosines = evaluation.gallery_vectors[own] @ vector
                misses.append(
                    (cosines.max() - others[0][1], i, others[:4], gallery[own[cosines.argmax()]], cosines.max())
                )

    confused = [
        Row(
            f"{label} taken for {guess}: {len(images)} {'image' if len(images) == 1 else 'images'}",
            [_card(image, is_query=True) for image in images[:3]] + [_card(gallery[i]) for i in members[guess][:3]],
        )
        for (label, guess), images in sorted(confusions.items(), key=lambda pair: -len(pair[1]))[:_ROWS]
    ]
    worst = [
        Row(
            f"{queries[i].label}: the query, its first matches, and the nearest image of its own class",
            [_card(queries[i], is_query=True), *(_card(s, f"{score:.3f}") for s, score in [*matches, (right, cosine)])],
        )
        for _, i, matches, right, cosine in sorted(misses, key=lambda miss: miss[:2])[:_ROWS]
    ]
    return confused, worst


def _points(feed: Feed, samples: Sequence[Sample]) -> tuple[list[str], dict[str, tuple[np.ndarray, np.ndarray]]]:
    """The embeddings of a few of the largest classes, and the strongest local descriptors behind them."""
    classes = [str(name) for name, _ in Counter(sample.label for sample in samples).most_common(_PLOTTED_CLASSES)]
    chosen = [s for name in classes for s in some_of([s for s in samples if s.label == name], _PLOTTED_IMAGES)]
    views = [View(sample.path) for sample in chosen]
    found = collect(feed.apply(lambda maps: [feed.model.from_maps(maps)[1], maps[-1].flatten(2).mT], views, "Plotting"))
    embeddings, local = found.tensors
    strongest = local.norm(dim=2).topk(min(_PLOTTED_POSITIONS, local.shape[1])).indices
    local = unit(local.take_along_dim(strongest[..., None], 1))
    numbers = np.array([classes.index(str(chosen[position].label)) for position in found.positions])
    return classes, {
        "Local descriptors": (local.flatten(0, 1).numpy(), numbers.repeat(local.shape[1])),
        "Image embeddings": (embeddings.numpy(), numbers),
    }


def describe_run(
    summary: str, recipe: str, history: Sequence[Mapping[str, float]], evaluation: Evaluation | None, feed: Feed
) -> RunReport:
    if evaluation is None:
        return RunReport(summary, recipe, history)
    mistakes, points = _mistakes(evaluation), _points(feed, evaluation.queries)
    return RunReport(summary, recipe, history, evaluation.metrics, *mistakes, *points)
