"""Collecting the content of a run's report: the model's mistakes, and points for scatter plots."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._data import Sample, View
from .._embedding import Runner, some_of
from .._pooling import unit
from .._reports import Card, Row, RunReport, image_count
from .._search import Evaluation, nearest
from .._training import PHASE_NAMES

_ROWS_SHOWN = 5
_PLOTTED_CLASSES = 6
_PLOTTED_IMAGES = 12  # Of each class.
_PLOTTED_POSITIONS = 16  # Of each image.


class _Miss(NamedTuple):
    """A query whose first match has the wrong class.

    Attributes:
        margin: The cosine to `nearest_right`, minus the cosine to the first match.
        query: A position among the queries.
        nearest_right: The position in the gallery of the nearest image of the query's own class.
    """

    margin: float
    query: int
    nearest_right: int


def _card(sample: Sample, *lines: str, is_query: bool = False) -> Card:
    return Card(sample.path, sample.label or "", [*lines, sample.path.name], is_query)


def _positions_by_label(samples: Sequence[Sample]) -> dict[str | None, list[int]]:
    positions = defaultdict(list)
    for position, sample in enumerate(samples):
        positions[sample.label].append(position)
    return positions


def _guesses(evaluation: Evaluation) -> Sequence[str | None]:
    """Each query's predicted class, or without a classifier the class of its first match."""
    if evaluation.predicted:
        return evaluation.predicted
    return [evaluation.gallery[i].label if i >= 0 else None for i in evaluation.matches[:, 0]]


def _confusions(evaluation: Evaluation) -> list[Row]:
    """One row for each of the commonest pairs of a true class and the class it was taken for."""
    confusions = defaultdict(list)
    for query, guess in zip(evaluation.queries, _guesses(evaluation), strict=True):
        if guess not in (query.label, None):
            confusions[query.label, guess].append(query)
    commonest = sorted(confusions.items(), key=lambda pair: -len(pair[1]))[:_ROWS_SHOWN]

    members = _positions_by_label(evaluation.gallery)
    rows = []
    for (label, guess), queries in commonest:
        cards = [_card(query, is_query=True) for query in queries[:3]]
        cards += [_card(evaluation.gallery[i]) for i in members[guess][:3]]
        rows.append(Row(f"{label} taken for {guess}: {image_count(len(queries))}", cards))
    return rows


def _cosine(evaluation: Evaluation, query: int, image: int) -> float:
    return float(evaluation.query_vectors[query] @ evaluation.gallery_vectors[image])


def _misses(evaluation: Evaluation) -> list[_Miss]:
    queries = evaluation.queries
    gallery = evaluation.gallery
    first_matches = evaluation.matches[:, 0]
    missed_by_label = defaultdict(list)
    for query in np.flatnonzero(first_matches >= 0).tolist():
        if gallery[first_matches[query]].label != queries[query].label:
            missed_by_label[queries[query].label].append(query)

    members = _positions_by_label(gallery)
    misses = []
    for label, missed in missed_by_label.items():
        # Find two neighbours within the class, since the nearest may be the query itself.
        class_vectors = evaluation.gallery_vectors[members[label]]
        _, found = nearest(evaluation.query_vectors[missed], class_vectors, 2)
        neighbours = np.array(members[label])[found].tolist()
        for query, pair in zip(missed, neighbours, strict=True):
            is_itself = gallery[pair[0]].path == queries[query].path
            right = pair[1] if is_itself else pair[0]
            to_right = _cosine(evaluation, query, right)
            to_wrong = _cosine(evaluation, query, first_matches[query])
            misses.append(_Miss(to_right - to_wrong, query, right))
    return misses


def _worst_misses(evaluation: Evaluation) -> list[Row]:
    """One row for each of the queries where a wrong class wins by the widest margin."""
    rows = []
    for miss in sorted(_misses(evaluation))[:_ROWS_SHOWN]:
        query = evaluation.queries[miss.query]
        cards = [_card(query, is_query=True)]
        for image in (*evaluation.matches[miss.query], miss.nearest_right):
            if image >= 0:
                cosine = _cosine(evaluation, miss.query, image)
                cards.append(_card(evaluation.gallery[image], f"{cosine:.3f}"))
        contents = "the query, its first matches, and the nearest image of its own class"
        rows.append(Row(f"{query.label}: {contents}", cards))
    return rows


def _largest_classes(samples: Sequence[Sample]) -> list[str]:
    sizes = Counter(sample.label for sample in samples)
    return [str(label) for label, _ in sizes.most_common(_PLOTTED_CLASSES)]


def _points(
    runner: Runner,
    samples: Sequence[Sample],
    classes: list[str],
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The embeddings of a few images of each class, and their strongest local descriptors.

    The result has the form of `RunReport.points`.
    """
    chosen: list[Sample] = []
    for label in classes:
        chosen += some_of([sample for sample in samples if sample.label == label], _PLOTTED_IMAGES)
    views = [View(sample.path) for sample in chosen]
    outputs = runner.collect(views, ["embedding", "last_map"], "Plotting")
    local = outputs.tensors["last_map"].flatten(2).mT  # (images, positions, channels)
    count = min(_PLOTTED_POSITIONS, local.shape[1])
    strongest = local.norm(dim=2).topk(count).indices
    local = unit(local.take_along_dim(strongest[..., None], 1))
    numbers = np.array([classes.index(str(chosen[i].label)) for i in outputs.positions])
    return {
        "Local descriptors": (local.flatten(0, 1).numpy(), numbers.repeat(count)),
        "Image embeddings": (outputs.tensors["embedding"].numpy(), numbers),
    }


def describe_run(
    summary: str,
    recipe: str,
    history: Sequence[Mapping[str, float]],
    evaluation: Evaluation | None,
    runner: Runner,
) -> RunReport:
    """Collect what the report shows. With no `evaluation`, that is the curves and the recipe."""
    phases = [PHASE_NAMES[int(row["stage"])] for row in history]
    if evaluation is None:
        return RunReport(summary, recipe, history, phases)
    classes = _largest_classes(evaluation.queries)
    return RunReport(
        summary,
        recipe,
        history,
        phases,
        metrics=evaluation.metrics,
        confused=_confusions(evaluation),
        worst=_worst_misses(evaluation),
        plotted_classes=classes,
        points=_points(runner, evaluation.queries, classes),
    )
