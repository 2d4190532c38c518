"""Presenting the result of `kspd index evaluate`, in the terminal and as an HTML page."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._files import with_box
from .._index import Assessment
from .._recognition import reliability
from .._reports import Card, Row, Section, figure, image_count, sections_page

_PAIRS_SHOWN = 10
_PICTURES_SHOWN = 3
_CLASSES_SHOWN = 500


class _Wording(NamedTuple):
    """A metric's short label, and the explanation that the page adds."""

    label: str
    meaning: str


_METRICS = {
    "top1": _Wording(
        "top-1 accuracy on known classes",
        "The share of right labels, among the queries whose class is in the index.",
    ),
    "unknown_auroc": _Wording(
        "telling known from unknown (AUROC)",
        "How often a query of a known class gets a higher probability than a query of an "
        "unknown class. Guessing scores 50%.",
    ),
    "calibration_error": _Wording(
        "calibration error (lower is better)",
        "The average gap between the stated probability and the share of right labels.",
    ),
    "answered": _Wording(
        "answered (not called unknown)",
        "The share of the queries that were not called unknown.",
    ),
    "precision": _Wording(
        "precision of those answers",
        "The share of those answers that were right.",
    ),
    "queries": _Wording("queries", "The number of query images."),
    "unknown": _Wording(
        "  of classes not in the index",
        "The number of queries whose class is not in the index.",
    ),
    "accepted": _Wording(
        "    of those, wrongly given a label",
        "How many of those queries got a label, although they should have been called unknown.",
    ),
    "skipped": _Wording(
        "unreadable images skipped",
        "The number of images that could not be read.",
    ),
}

Mistakes = dict[tuple[str, str], list[int]]
"""Maps (true label, given label) to the positions of those queries. The commonest pair is first."""


def _shown_metrics(assessment: Assessment) -> dict[str, float]:
    """The metrics that are single numbers and apply to these queries, by their keys in `_METRICS`."""
    metrics = assessment.metrics()
    strangers = ~assessment.in_index
    metrics["accepted"] = int((strangers & assessment.answered).sum()) if strangers.any() else None
    return {key: metrics[key] for key in _METRICS if metrics[key] is not None}


def figures_of(assessment: Assessment) -> dict[str, float]:
    """The metrics to print, each under a label in plain words."""
    return {_METRICS[key].label: value for key, value in _shown_metrics(assessment).items()}


def _mistakes(assessment: Assessment, counted: np.ndarray) -> Mistakes:
    """The wrongly named queries, among those that the boolean mask `counted` selects."""
    pairs = defaultdict(list)
    for i in np.flatnonzero(counted & ~assessment.right).tolist():
        pairs[str(assessment.queries[i].label), str(assessment.results[i].label)].append(i)
    return dict(sorted(pairs.items(), key=lambda pair: -len(pair[1])))


def _mistake_row(assessment: Assessment, label: str, given: str, positions: list[int]) -> Row:
    """A few queries of the class `label`, followed by their matches in the class `given`."""
    cards = []
    matched = []
    for position in positions[:_PICTURES_SHOWN]:
        path = assessment.queries[position].path
        result = assessment.results[position]
        outcome = "taken for" if result.known else "called unknown, with the best guess"
        lines = [f"{outcome} {given} ({result.probability:.0%})", path.name]
        cards.append(Card(path, label, lines, is_query=True))
        matched += [with_box(Path(match.path), match.box) for match in result.matches if match.label == given]
    distinct = list(dict.fromkeys(matched))
    cards += [Card(picture, given, [Path(picture).name]) for picture in distinct[:_PICTURES_SHOWN]]
    return Row(f"{label} taken for {given}: {image_count(len(positions))}", cards)


def _mistakes_section(heading: str, assessment: Assessment, mistakes: Mistakes) -> Section:
    note = (
        "The queries have blue frames. They are followed by their nearest images in the class that they were taken for."
    )
    rows = []
    for (label, given), positions in list(mistakes.items())[:_PAIRS_SHOWN]:
        rows.append(_mistake_row(assessment, label, given, positions))
    return Section(heading, note, rows)


def _classes_section(assessment: Assessment, mistakes: Mistakes) -> Section:
    taken_for: dict[str, Counter[str]] = defaultdict(Counter)
    for (label, given), positions in mistakes.items():
        taken_for[label][given] = len(positions)
    classes = list(assessment.by_class().items())
    table = [["class", "top-1", "queries", "taken for"]]
    for label, outcomes in classes[:_CLASSES_SHOWN]:
        others = ", ".join(f"{given} ({count})" for given, count in taken_for[label].most_common(3))
        table.append([label, figure(float(np.mean(outcomes))), figure(len(outcomes)), others])
    note = ""
    if len(classes) > _CLASSES_SHOWN:
        note = f"These are the worst {_CLASSES_SHOWN} of {len(classes):,}. --json lists them all."
    return Section("The classes, from worst to best", note, table=table)


def _probabilities_section(assessment: Assessment) -> Section:
    from .._reports import plots

    probabilities = assessment.probabilities
    right = assessment.right
    calibration = assessment.calibration
    note = (
        "In the first plot, the points of a well calibrated index lie on the dashed line. A larger "
        "point stands for more queries. In the second plot, the dot marks the current threshold, a "
        f"probability of {calibration.threshold:.0%}, and the dashed line marks the target "
        f"precision. The index is calibrated on {calibration.source}."
    )
    shown = {}
    title = "Reliability"
    shown[title] = plots.reliability(title, *reliability(probabilities, right))
    title = "Precision against the share answered"
    answered = assessment.answered
    shown[title] = plots.precision(title, probabilities, right, answered, calibration.precision)
    return Section("Can the probabilities be trusted?", note, plots=shown)


def as_page(name: str, assessment: Assessment) -> str:
    table = [["name", "value", "meaning"]]
    for key, value in _shown_metrics(assessment).items():
        table.append([_METRICS[key].label.strip(), figure(value), _METRICS[key].meaning])
    confused = _mistakes(assessment, assessment.in_index)
    accepted = _mistakes(assessment, ~assessment.in_index & assessment.answered)

    sections = [Section("Metrics", table=table), _probabilities_section(assessment)]
    if confused:
        sections.append(_mistakes_section("The most confused classes", assessment, confused))
    if accepted:
        heading = "Unknown classes that were taken for known ones"
        sections.append(_mistakes_section(heading, assessment, accepted))
    sections.append(_classes_section(assessment, confused))
    note = "The index chose a label for each query. This page compares those labels with the true ones."
    return sections_page(f"Evaluation of the index {name}", note, sections)
