"""Presenting an index's figures: those that it expects, and those of `kspd index evaluate`, as text and as a page."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._data import Synthetic
from .._files import with_box
from .._index import Assessment
from .._recognition import Calibration, Expected, reliability
from .._reports import (
    Card,
    Figures,
    Row,
    Section,
    Sighted,
    as_settings,
    classes_section,
    counted,
    figure,
    isolated,
    sections_page,
    views_section,
)
from .._search import estimate

_PRECISIONS_SHOWN = (0.8, 0.9, 0.95, 0.99)
_PAIRS_SHOWN = 10
_PICTURES_SHOWN = 3
_SIGHTINGS_SHOWN = 6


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


def figures_of(assessment: Assessment) -> Figures:
    """The metrics to print, each under a label in plain words."""
    values, right, scenes = _shown_metrics(assessment), assessment.right, assessment.scenes
    outcomes = {
        "top1": np.where(assessment.in_index, right, np.nan),
        "answered": assessment.answered.astype(float),
        "precision": np.where(assessment.answered, right, np.nan),
    }
    intervals = {_METRICS[key].label: estimate(each, scenes) for key, each in outcomes.items() if key in values}
    basis = f"Measured on {counted(len(scenes), len(set(scenes)), 'queries')}."
    return Figures({_METRICS[key].label: value for key, value in values.items()}, intervals, basis)


def expectation_of(summary: Mapping[str, Any]) -> str:
    """Say in words what `Index.calibrate` returned."""
    expected = Expected.parse(summary["expected"])
    rule = (
        f'For a precision of {100 * summary["precision"]:g}%, the answer is "unknown" when the best label\'s '
        f"probability is below {summary['threshold']:.0%}."
    )
    if expected.reachable:
        precision, answered = expected.reachable
        rule = (
            f"No threshold gives a precision of {100 * summary['precision']:g}%, so every new photograph is called "
            f"unknown. The most is {int(100 * precision)}%, for {answered:.0%} of the queries."
        )
    measured = {"top1": expected.top1, "precision": expected.precision, "answered": expected.answered}
    intervals = {f"expected {name}": each for name, each in measured.items() if each}
    if not intervals:
        return f"{rule} That precision is not measured. Run `kspd index calibrate` with labelled photographs."
    kind = "calibration images" if summary["calibrated_on"] == "held-out images" else "own images that were held out"
    basis = f"Measured on {counted(expected.images, expected.scenes, kind)}."
    if summary["calibrated_on"] == "synthetic views":
        basis = (
            f"Measured on {expected.images:,} synthetic views of the index's own pictures, and on no photograph. Real "
            "figures may be far lower, most of all for things without print. To measure them, run "
            "`kspd index calibrate` with labelled photographs."
        )
    if summary["calibrated_on"] == "own images":
        basis += " It assumes that one query in twenty is of a class that the index lacks."
    return f"{rule}\n{Figures({name: each.mean for name, each in intervals.items()}, intervals, basis).as_text()}"


def _mistakes(assessment: Assessment, counted: np.ndarray) -> Mistakes:
    """The wrongly named queries, among those that the boolean mask `counted` selects."""
    pairs = defaultdict(list)
    for i in np.flatnonzero(counted & ~assessment.right).tolist():
        pairs[str(assessment.queries[i].label), str(assessment.results[i].label)].append(i)
    return dict(sorted(pairs.items(), key=lambda pair: -len(pair[1])))


def _sighted(assessment: Assessment, position: int) -> Sighted | None:
    if not (sighting := assessment.results[position].sighting):
        return None
    return Sighted(assessment.queries[position].path, assessment.sighted[sighting.id], sighting)


def _sightings_section(assessment: Assessment) -> Section:
    """Right answers, from the best supported to the least."""
    found = {i: each.sighting.support for i, each in enumerate(assessment.results) if each.sighting}
    right = sorted((i for i in found if assessment.right[i]), key=found.__getitem__, reverse=True)
    cards = []
    for i in right[:: 1 + len(right) // _SIGHTINGS_SHOWN]:
        query, result = assessment.queries[i], assessment.results[i]
        lines = [f"support {found[i]:.2f}, probability {result.probability:.0%}", query.path.name]
        cards.append(Card(query.path, str(query.label), lines, is_query=True, sighted=_sighted(assessment, i)))
    note = (
        f"Keypoints found the best class in {len(found):,} of the {len(assessment.results):,} queries. These are right "
        "answers, from the best supported to the least. The object is outlined, and dots mark the points that match."
    )
    return Section("What keypoints found", note, [Row("", cards)])


def _mistake_row(assessment: Assessment, label: str, given: str, positions: list[int]) -> Row:
    """A few queries of the class `label`, followed by their matches in the class `given`."""
    cards = []
    matched = []
    for position in positions[:_PICTURES_SHOWN]:
        path = assessment.queries[position].path
        result = assessment.results[position]
        outcome = "taken for" if result.known else "called unknown, with the best guess"
        lines = [f"{outcome} {isolated(given)} ({result.probability:.0%})", path.name]
        cards.append(Card(path, label, lines, is_query=True, sighted=_sighted(assessment, position)))
        matched += [with_box(Path(match.path), match.box) for match in result.matches if match.label == given]
    distinct = list(dict.fromkeys(matched))
    cards += [Card(picture, given, [Path(picture).name]) for picture in distinct[:_PICTURES_SHOWN]]
    total = Counter(assessment.labels)[label]
    return Row(f"{isolated(label)} taken for {isolated(given)}: {len(positions):,} of {total:,}", cards)


def _mistakes_section(heading: str, assessment: Assessment, mistakes: Mistakes) -> Section:
    note = (
        f"These are {min(_PAIRS_SHOWN, len(mistakes))} of {len(mistakes):,} pairs. The queries have blue frames. "
        "They are followed by their nearest images in the class that they were taken for."
    )
    rows = []
    for (label, given), positions in list(mistakes.items())[:_PAIRS_SHOWN]:
        rows.append(_mistake_row(assessment, label, given, positions))
    return Section(heading, note, rows)


def _reliability_section(assessment: Assessment) -> Section:
    from .._reports import plots

    note = "The points of a well calibrated index lie on the dashed line. A larger point stands for more queries."
    plot = plots.reliability("Reliability", *reliability(assessment.probabilities, assessment.right))
    return Section("Can the probabilities be trusted?", note, plots={"Reliability": plot})


def _precisions_section(assessment: Assessment) -> Section:
    """What `calibrate` would make of these queries, by its own rule."""
    table = [["--precision", "threshold", "answered", "right answers"]]
    for precision in sorted({*_PRECISIONS_SHOWN, assessment.calibration.precision}):
        fitted = Calibration.fit(assessment.evidence, "held-out images", precision, assessment.calibration.rule.centre)
        answered, right = fitted.expected.answered, fitted.expected.precision
        if answered and right and not fitted.expected.reachable:
            table.append([f"{precision:g}", *map(figure, (fitted.threshold, answered.mean, right.mean))])
        elif answered:
            table.append([f"{precision:g}", "out of reach", figure(0.0), ""])
    heading = "What another precision would answer"
    if len(table) == 1:
        return Section(heading, "Too few of these queries are new to the index to tell.")
    note = "This is what the index would expect, if it were calibrated on these queries."
    if assessment.in_index.all():
        note += " None is of an unknown class, so it assumes that one in twenty will be."
    return Section(heading, note, table=table)


def _verdict(assessment: Assessment) -> str:
    metrics, aim = assessment.metrics(), assessment.calibration.precision
    verdict = f"The best label is right for {metrics['top1']:.0%} of the queries whose class is in the index."
    if metrics["precision"] is None:
        return f"{verdict} The index calls every query unknown."
    found = estimate(np.where(assessment.answered, assessment.right, np.nan), assessment.scenes)
    outcome = "reaches" if found.mean >= aim else "is within chance of" if found.high >= aim else "falls short of"
    return (
        f"{verdict} The index answers {metrics['answered']:.0%} of all queries, and {found.mean:.0%} of those answers "
        f"are right. That {outcome} the {100 * aim:g}% that was asked for."
    )


def as_page(assessment: Assessment, settings: Mapping[str, object], views: Sequence[Synthetic]) -> str:
    confused = _mistakes(assessment, assessment.in_index)
    accepted = _mistakes(assessment, ~assessment.in_index & assessment.answered)

    sections = [figures_of(assessment).as_section(dict(_METRICS.values()))]
    sections += [_precisions_section(assessment), _reliability_section(assessment)]
    if confused:
        sections.append(_mistakes_section("The most confused classes", assessment, confused))
    if accepted:
        heading = "Unknown classes that were taken for known ones"
        sections.append(_mistakes_section(heading, assessment, accepted))
    if assessment.sighted:
        sections.append(_sightings_section(assessment))
    if views:
        sections.append(views_section(views, "The index has few images of a class, and makes up for that with views."))
    guesses = np.array([result.label for result in assessment.results], object)
    sections.append(classes_section(*(labels[assessment.in_index].tolist() for labels in (assessment.labels, guesses))))
    note = "The index chose a label for each query. This page compares those labels with the true ones."
    title = f"Evaluation of the index {settings['index']}"
    return sections_page(title, _verdict(assessment), note, sections, as_settings(settings))
