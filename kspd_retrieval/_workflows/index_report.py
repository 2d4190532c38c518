"""The page of `kspd index evaluate`."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._index import Assessment, reliability
from .._reports import Card, Row, Section, figure, sections_page

_PAIRS, _PICTURES, _CLASSES = 10, 3, 500


class _Wording(NamedTuple):
    """A metric's short label for the terminal, and its explanation for the page."""

    label: str
    meaning: str


_METRICS = {
    "top1": _Wording(
        "top-1 accuracy on known classes",
        "The share of right names, among the queries whose class is in the index.",
    ),
    "unknown_auroc": _Wording(
        "telling known from unknown (AUROC)",
        "How often a query of a known class gets a higher probability than a query of an "
        "unknown class. Guessing scores 50%.",
    ),
    "calibration_error": _Wording(
        "calibration error (lower is better)",
        "The average gap between the stated probability and the share of right names.",
    ),
    "answered": _Wording(
        "answered (not called unknown)",
        "The share of the queries that were not called unknown.",
    ),
    "precision": _Wording("precision of those answers", "The share of those answers that were right."),
    "queries": _Wording("queries", "The number of query images."),
    "unknown": _Wording(
        "queries of unknown classes",
        "The number of queries whose class is not in the index.",
    ),
    "skipped": _Wording("unreadable images skipped", "The number of images that could not be read."),
}

Mistakes = dict[tuple[str, str], list[int]]
"""For a true label and the one that was given, the queries' positions, with the commonest pair first."""


def _shown_metrics(assessment: Assessment) -> dict[str, float]:
    """The metrics that are single numbers and apply to these queries, by their JSON keys."""
    metrics = assessment.metrics()
    return {key: metrics[key] for key in _METRICS if metrics[key] is not None}


def figures_of(assessment: Assessment) -> dict[str, float]:
    """The metrics to print, each under a label in plain words."""
    return {_METRICS[key].label: value for key, value in _shown_metrics(assessment).items()}


def _mistakes(assessment: Assessment, counted: np.ndarray) -> Mistakes:
    pairs = defaultdict(list)
    for i in np.flatnonzero(counted & ~assessment.right).tolist():
        pairs[str(assessment.queries[i].label), str(assessment.results[i].label)].append(i)
    return dict(sorted(pairs.items(), key=lambda pair: -len(pair[1])))


def _pictures(assessment: Assessment, mistakes: Mistakes) -> list[Row]:
    rows = []
    for (label, given), positions in list(mistakes.items())[:_PAIRS]:
        asked = [(assessment.queries[i].path, assessment.results[i]) for i in positions[:_PICTURES]]
        cards = [Card(path, label, [f"{result.probability:.0%} sure", path.name], True) for path, result in asked]
        stored = dict.fromkeys(
            match._picture for _, result in asked for match in result.matches if match.label == given
        )
        cards += [Card(path, given, [Path(path).name]) for path in list(stored)[:_PICTURES]]
        count = f"{len(positions)} {'image' if len(positions) == 1 else 'images'}"
        rows.append(Row(f"{label} taken for {given}: {count}", cards))
    return rows


def _classes(assessment: Assessment, mistakes: Mistakes) -> Section:
    taken_for: dict[str, Counter[str]] = defaultdict(Counter)
    for (label, given), positions in mistakes.items():
        taken_for[label][given] = len(positions)
    table = [["class", "top-1", "queries", "taken for"]]
    for label, outcomes in (classes := list(assessment.by_class().items()))[:_CLASSES]:
        others = ", ".join(f"{given} ({count})" for given, count in taken_for[label].most_common(3))
        table.append([label, figure(float(np.mean(outcomes))), figure(len(outcomes)), others])
    note = f"The worst {_CLASSES} of {len(classes):,}. --json gives all." if len(classes) > _CLASSES else ""
    return Section("The classes, from worst to best", note, table=table)


def _probabilities(assessment: Assessment) -> Section:
    from .._reports import plots

    outcomes, calibration = (assessment.probabilities, assessment.right), assessment.calibration
    note = (
        "In the first plot, the points of a calibrated index lie on the dashed line; a larger point has more queries. "
        f"In the second, the dot is today's threshold, a probability of {calibration.threshold:.0%}, and the dashed "
        f"line is the precision that was asked for. The index is calibrated on {calibration.source}."
    )
    first, second = "Reliability", "Precision against the share answered"
    shown = {
        first: plots.reliability(first, *reliability(*outcomes)),
        second: plots.precision(second, *outcomes, assessment.answered, calibration.precision),
    }
    return Section("Can the probabilities be trusted?", note, plots=shown)


def as_page(name: str, assessment: Assessment) -> str:
    figures = [[key, figure(value), _METRICS[key].meaning] for key, value in _shown_metrics(assessment).items()]
    confused = _mistakes(assessment, assessment.in_index)
    accepted = _mistakes(assessment, ~assessment.in_index & assessment.answered)
    frames = "In blue frames, the queries. After them, their nearest images of the class that they were taken for."
    sections = [
        Section("Figures", table=[["name", "value", "meaning"], *figures]),
        _probabilities(assessment),
        *(
            Section(heading, frames, _pictures(assessment, mistakes))
            for heading, mistakes in (("The most confused classes", confused), ("Unknown, but answered", accepted))
            if mistakes
        ),
        _classes(assessment, confused),
    ]
    return sections_page(
        f"Evaluation of the index {name}", "Labelled queries against the index as it stands.", sections
    )
