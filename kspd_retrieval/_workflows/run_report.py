"""What a run's report shows: its mistakes, and where its classes lie."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from .._data import Sample, View
from .._embedding import Runner, some_of
from .._pooling import unit
from .._reports import Card, Row, RunReport
from .._search import Evaluation, nearest
from .._training import PHASE_NAMES

_ROWS = 5
_PLOTTED_CLASSES, _PLOTTED_IMAGES, _PLOTTED_POSITIONS = 6, 12, 16


def _card(sample: Sample, *lines: str, is_query: bool = False) -> Card:
    return Card(sample.path, sample.label or "", [*lines, sample.path.name], is_query)


def _members(samples: Sequence[Sample]) -> dict[str | None, list[int]]:
    members = defaultdict(list)
    for i, sample in enumerate(samples):
        members[sample.label].append(i)
    return members


def _confusions(evaluation: Evaluation) -> list[Row]:
    """The commonest pairs of a class and the one that it was taken for."""
    gallery, members, confusions = evaluation.gallery, _members(evaluation.gallery), defaultdict(list)
    guesses: Sequence[str | None] = [gallery[i].label if i >= 0 else None for i in evaluation.matches[:, 0]]
    for query, guess in zip(evaluation.queries, evaluation.predicted or guesses, strict=True):
        if guess not in (query.label, None):
            confusions[query.label, guess].append(query)
    return [
        Row(
            f"{label} taken for {guess}: {len(images)} {'image' if len(images) == 1 else 'images'}",
            [_card(image, is_query=True) for image in images[:3]] + [_card(gallery[i]) for i in members[guess][:3]],
        )
        for (label, guess), images in sorted(confusions.items(), key=lambda pair: -len(pair[1]))[:_ROWS]
    ]


def _worst_misses(evaluation: Evaluation) -> list[Row]:
    """The queries that a wrong class wins by the most."""
    queries, gallery, matches = evaluation.queries, evaluation.gallery, evaluation.matches
    members, missed = _members(gallery), defaultdict(list)
    for i in np.flatnonzero(matches[:, 0] >= 0).tolist():
        if gallery[matches[i, 0]].label != queries[i].label:
            missed[queries[i].label].append(i)

    def cosine(query: int, image: int) -> float:
        return float(evaluation.query_vectors[query] @ evaluation.gallery_vectors[image])

    misses = []
    for label, asked in missed.items():  # Two neighbours within the class, since one may be the query itself.
        _, found = nearest(evaluation.query_vectors[asked], evaluation.gallery_vectors[members[label]], 2)
        for i, pair in zip(asked, np.array(members[label])[found].tolist(), strict=True):
            right = pair[0] if gallery[pair[0]].path != queries[i].path else pair[1]
            misses.append((cosine(i, right) - cosine(i, matches[i, 0]), i, right))

    rows = []
    for _, i, right in sorted(misses)[:_ROWS]:
        cards = [_card(gallery[image], f"{cosine(i, image):.3f}") for image in (*matches[i], right) if image >= 0]
        title = f"{queries[i].label}: the query, its first matches, and the nearest image of its own class"
        rows.append(Row(title, [_card(queries[i], is_query=True), *cards]))
    return rows


def _points(runner: Runner, samples: Sequence[Sample]) -> tuple[list[str], dict[str, tuple[np.ndarray, np.ndarray]]]:
    """The embeddings of a few of the largest classes, and the strongest local descriptors behind them."""
    classes = [str(name) for name, _ in Counter(sample.label for sample in samples).most_common(_PLOTTED_CLASSES)]
    chosen = [s for name in classes for s in some_of([s for s in samples if s.label == name], _PLOTTED_IMAGES)]
    views = [View(sample.path) for sample in chosen]
    found = runner.collect(views, ["embedding", "last_map"], "Plotting")
    embeddings, local = found.tensors["embedding"], found.tensors["last_map"].flatten(2).mT
    strongest = local.norm(dim=2).topk(min(_PLOTTED_POSITIONS, local.shape[1])).indices
    local = unit(local.take_along_dim(strongest[..., None], 1))
    numbers = np.array([classes.index(str(chosen[position].label)) for position in found.positions])
    return classes, {
        "Local descriptors": (local.flatten(0, 1).numpy(), numbers.repeat(local.shape[1])),
        "Image embeddings": (embeddings.numpy(), numbers),
    }


def describe_run(
    summary: str, recipe: str, history: Sequence[Mapping[str, float]], evaluation: Evaluation | None, runner: Runner
) -> RunReport:
    phases = [PHASE_NAMES[int(row["stage"])] for row in history]
    if evaluation is None:
        return RunReport(summary, recipe, history, phases)
    mistakes, points = (_confusions(evaluation), _worst_misses(evaluation)), _points(runner, evaluation.queries)
    return RunReport(summary, recipe, history, phases, evaluation.metrics, *mistakes, *points)
