"""A run's `report.html`: its figures, its curves, its mistakes and its classes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from .._console import some
from .._data import Sample, Synthetic, View, classes_of
from .._embedding import Choice, Runner, some_of
from .._pooling import unit
from .._reports import Card, Figures, Row, Section, classes_section, isolated, sections_page, views_section
from .._search import Evaluation, nearest
from .._training import PHASE_NAMES

History = Sequence[Mapping[str, float]]

_PHASE_NOTES = {
    "head training": "Head training changes only the model's last layers.",
    "fine-tuning": "Fine-tuning also changes the pool, and any stages of the pretrained network that are not frozen.",
    "refit": "The refit computes the last layers again, without gradient steps.",
}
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


def _guesses(evaluations: Sequence[Evaluation]) -> list[tuple[Sample, str | None]]:
    """Each counted query with its predicted class, or without a classifier the class of its first match."""
    guesses: list[tuple[Sample, str | None]] = []
    for each in evaluations:
        by_search = [each.gallery[i].label if i >= 0 else None for i in each.matches[:, 0]]
        is_counted = ~np.isnan(each.outcomes.get("top1", np.where(each.matches[:, 0] >= 0, 0, np.nan)))
        guesses += compress(zip(each.queries, each.predicted or by_search, strict=True), is_counted)
    return guesses


def _confusions(guesses: Sequence[tuple[Sample, str | None]], gallery: Sequence[Sample]) -> Section:
    """One row for each of the commonest pairs of a true class and the class it was taken for."""
    confusions = defaultdict(list)
    for query, guess in guesses:
        if guess != query.label:
            confusions[str(query.label), str(guess)].append(query)
    commonest = sorted(confusions.items(), key=lambda pair: -len(pair[1]))[:_ROWS_SHOWN]

    members, sizes = _positions_by_label(gallery), Counter(query.label for query, _ in guesses)
    rows = []
    for (label, guess), queries in commonest:
        cards = [_card(query, is_query=True) for query in queries[:3]]
        cards += [_card(gallery[i]) for i in members[guess][:3]]
        rows.append(Row(f"{isolated(label)} taken for {isolated(guess)}: {len(queries):,} of {sizes[label]:,}", cards))
    note = (
        f"These are {len(rows)} of the {len(confusions):,} pairs that were confused. The misnamed images have blue "
        "frames. They are followed by examples of the class that they were taken for."
    )
    return Section("The most confused classes", note, rows)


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


def _worst_misses(evaluations: Sequence[Evaluation]) -> Section:
    """One row for each of the queries where a wrong class wins by the widest margin."""
    misses = [(miss, evaluation) for evaluation in evaluations for miss in _misses(evaluation)]
    rows = []
    for miss, evaluation in sorted(misses, key=lambda pair: pair[0])[:_ROWS_SHOWN]:
        query = evaluation.queries[miss.query]
        cards = [_card(query, is_query=True)]
        for image in (*evaluation.matches[miss.query], miss.nearest_right):
            if image >= 0:
                cosine = _cosine(evaluation, miss.query, image)
                cards.append(_card(evaluation.gallery[image], f"{cosine:.3f}"))
        rows.append(Row("", cards))
    note = (
        "Each row has a query in a blue frame, its first matches, and the nearest image of its own class. "
        "The number under an image is its cosine similarity to the query."
    )
    return Section("The worst queries", note, rows)


def _largest_classes(samples: Sequence[Sample]) -> list[str]:
    sizes = Counter(sample.label for sample in samples)
    return [str(label) for label, _ in sizes.most_common(_PLOTTED_CLASSES)]


def _points(
    runner: Runner,
    samples: Sequence[Sample],
    classes: list[str],
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The embeddings of a few images of each class, and their strongest local descriptors.

    Each plot's title maps to its points, (n, d), and their positions in `classes`, (n,).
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


def _scatters(runner: Runner, queries: Sequence[Sample], are_learned: bool) -> Section:
    from .._reports import plots

    classes = _largest_classes(queries)
    note = (
        "Each colour is one of the largest classes, and points lie close together if the model finds them alike. "
        "In the first plot a point is a patch of an image. Classes share many patches, so mixed colours are normal. "
        "In the second it is a whole image. Similar classes may overlap, because only two dimensions are shown."
    )
    if are_learned:
        note += " The model has learned from these images, so new ones will lie less tidily."
    drawn = {title: plots.scatter(title, *points) for title, points in _points(runner, queries, classes).items()}
    key = dict(zip(classes, plots.COLOURS, strict=False))
    return Section("Local descriptors and image embeddings", note, plots=drawn, key=key)


def _curves(history: History) -> Section:
    from .._reports import plots

    names = list(dict.fromkeys(name for row in history for name in row))
    validation = [name for name in names if name.startswith("val ") and name != "val score"]
    not_losses = {"stage", "epoch", "seconds", "theta", "alpha", "val score", *validation}
    changed = [name for name in names if len({row[name] for row in history if name in row}) > 1]
    groups = {
        "Loss": [name for name in names if name not in not_losses],
        "Validation: " + ", ".join(name.removeprefix("val ") for name in validation): validation,
        "θ, the kernel's sharpness": [name for name in changed if name == "theta"],
        "α, the matrix power": [name for name in changed if name == "alpha"],
    }
    phases = [PHASE_NAMES[int(row["stage"])] for row in history]
    notes = ["The background colour shows the phase.", *(note for name, note in _PHASE_NOTES.items() if name in phases)]
    drawn = {title: plots.curves(title, history, group, phases) for title, group in groups.items() if group}
    return Section("Training", " ".join(notes), plots=drawn)


def _classes(guesses: Sequence[tuple[Sample, str | None]], asked: Collection[str], learned: Collection[str]) -> Section:
    counted = {str(query.label) for query, _ in guesses}
    notes = []
    if unlearned := sorted(map(isolated, set(asked) - counted - set(learned))):
        notes.append(f"The model never learned {len(unlearned):,} classes, which are left out: {some(unlearned)}.")
    if not counted.isdisjoint(learned) and (unmeasured := sorted(map(isolated, set(learned) - counted))):
        notes.append(f"No image of {len(unmeasured):,} classes was measured: {some(unmeasured)}.")
    return classes_section([str(query.label) for query, _ in guesses], [guess for _, guess in guesses], " ".join(notes))


def _verdict(figures: Figures) -> str:
    if not figures:
        return figures.basis
    name, claim = "recall@1", "The first match has the right class for"
    if "top1" in figures:
        name, claim = "top1", "The model names the right class for"
    found = figures.intervals[name]
    verdict = f"{claim} {found.mean:.0%} of the measured images."
    verdict += f" On more of their kind, expect {found.low:.0%} to {found.high:.0%}."
    return verdict + (" That is a rough figure: more scenes would narrow it." if found.high - found.low > 0.2 else "")


class Run(NamedTuple):
    """A finished run. `recipe` is TOML, `learned` has its classes, and `runner` is for this process alone."""

    name: str
    summary: str
    recipe: str
    history: History
    learned: Sequence[str]
    runner: Runner
    choice: Choice
    views: Sequence[Synthetic]


def as_page(run: Run, figures: Figures, evaluations: Sequence[Evaluation]) -> str:
    sections = [figures.as_section()] if figures else []
    if run.choice.scores:
        table = [["candidate", "held out"], *([name, f"{score:.1%}"] for name, score in run.choice.scores.items())]
        sections.append(Section("Layers and focus", run.choice.summary, table=table))
    if run.views:
        classes = len({view.label for view in run.views})
        note = f"The model also learned from {len(run.views):,} views of {classes:,} classes that have few images."
        sections.append(views_section(run.views, note))
    if run.history:
        sections.append(_curves(run.history))
    if figures:
        guesses, queries = _guesses(evaluations), [query for each in evaluations for query in each.queries]
        gallery = list({image.path: image for each in evaluations for image in each.gallery}.values())
        sections += [each for each in (_confusions(guesses, gallery), _worst_misses(evaluations)) if each.rows]
        sections.append(_classes(guesses, classes_of(queries), run.learned))
        sections.append(_scatters(run.runner, queries, are_learned=len(evaluations) > 1))
    return sections_page(f"Training report: {run.name}", _verdict(figures), run.summary, sections, run.recipe)
