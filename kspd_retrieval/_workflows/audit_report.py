"""What an audit found, as JSON, as text and as a page."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._console import some
from .._reports import Card, Row, Section, sections_page
from .._search.suspects import Suspect
from .audit import Audit

_IN_TEXT, _ON_PAGE, _PICTURES_IN_A_ROW = 5, 100, 12


def _paths(audit: Audit, positions: Iterable[int]) -> list[str]:
    return [str(audit.samples[position].path) for position in positions]


def _splits(audit: Audit, positions: Iterable[int]) -> list[str]:
    return sorted({split for position in positions if (split := audit.samples[position].split)})


def as_json(audit: Audit) -> dict[str, Any]:
    suspects = [(audit.samples[suspect.position], suspect) for suspect in audit.mislabelled]
    return {
        "images": len(audit.samples),
        "mislabelled": [
            {"path": str(sample.path), "label": sample.label, "suggested": suspect.suggested, "score": suspect.score}
            for sample, suspect in suspects
        ],
        "duplicates": [_paths(audit, copies) for copies in audit.duplicates],
        "across_splits": [_paths(audit, copies) for copies in audit.duplicates if len(_splits(audit, copies)) > 1],
        "outliers": _paths(audit, audit.outliers),
        "groups": [_paths(audit, group) for group in audit.groups],
        "skipped": list(audit.skipped),
    }


def as_text(audit: Audit) -> str:
    """The number of findings of each kind, and the first few of each."""
    found = as_json(audit)
    suspects = [
        f"{suspect['path']} is labelled {suspect['label']}, but looks like {suspect['suggested']}"
        for suspect in found["mislabelled"]
    ]
    groups = [f"{len(paths):,} images that look like {paths[0]}" for paths in found["groups"]]
    findings = {
        "Likely wrong labels": suspects,
        "Sets of duplicates": [some(paths, 3) for paths in found["duplicates"]],
        "Sets of duplicates that span splits": [some(paths, 3) for paths in found["across_splits"]],
        "Outliers (images unlike the rest)": found["outliers"],
        "Groups of similar unlabelled images": groups,
    }
    lines = []
    for heading, items in findings.items():
        lines.append(f"{heading}: {len(items):,}")
        lines += [f"  {item}" for item in items[:_IN_TEXT]]
        if len(items) > _IN_TEXT:
            lines.append(f"  ... and {len(items) - _IN_TEXT:,} more")
    lines.append("Add --html FILE to see the pictures, or --json to list every finding.")
    return "\n".join(lines)


def _card(audit: Audit, position: int, is_query: bool = False) -> Card:
    sample = audit.samples[position]
    folder = audit.root if audit.root.is_dir() else audit.root.parent
    path = sample.path.relative_to(folder) if sample.path.is_relative_to(folder) else sample.path
    return Card(sample.path, sample.label or "", [str(path)], is_query)


def _suspect(audit: Audit, suspect: Suspect, labels: np.ndarray) -> Row:
    def nearest_of(label: str) -> int:
        members = np.setdiff1d(np.flatnonzero(labels == label), [suspect.position])
        return members[(audit.vectors[members] @ audit.vectors[suspect.position]).argmax()]

    label = labels[suspect.position]
    others = [_card(audit, nearest_of(name)) for name in (suspect.suggested, label)]
    return Row("", [_card(audit, suspect.position, is_query=True), *others])


def _several(audit: Audit, heading: str, positions: np.ndarray) -> Row:
    return Row(heading, [_card(audit, position) for position in positions[:_PICTURES_IN_A_ROW]])


def _copies(audit: Audit, positions: np.ndarray) -> Row:
    identical = len(set(audit.first_with_bytes[positions])) == 1
    facts = [f"{len(positions)} {'identical files' if identical else 'near copies'}"]
    if len(splits := _splits(audit, positions)) > 1:
        facts.append(f"in {' and '.join(splits)}")
    if len({audit.samples[position].label for position in positions}) > 1:
        facts.append("under different labels")
    return _several(audit, ", ".join(facts), positions)


def _section(heading: str, note: str, count: int, rows: Sequence[Row]) -> Section:
    more = f" The first {_ON_PAGE} are shown, and --json lists all." if count > _ON_PAGE else ""
    return Section(f"{heading}: {count:,}", note + more, rows) if count else Section(f"{heading}: none")


def as_page(audit: Audit) -> str:
    labels = np.array([sample.label for sample in audit.samples], object)
    duplicates = sorted(audit.duplicates, key=lambda copies: len(_splits(audit, copies)) < 2)
    sections = [
        _section(
            "Likely wrong labels",
            "The likeliest come first; further down, most are only hard to tell. In a blue frame, the suspect. "
            "After it, its nearest image in the class that it seems to be, and its nearest in its own.",
            len(audit.mislabelled),
            [_suspect(audit, suspect, labels) for suspect in audit.mislabelled[:_ON_PAGE]],
        ),
        _section(
            "Duplicates",
            "Those across splits come first, since they make a model's figures look better than they are.",
            len(duplicates),
            [_copies(audit, copies) for copies in duplicates[:_ON_PAGE]],
        ),
        _section(
            "Outliers",
            "Images that look like no other, the strangest first.",
            len(audit.outliers),
            [Row("", [_card(audit, position) for position in audit.outliers[:_ON_PAGE]])],
        ),
        _section(
            "Groups of unlabelled images",
            "Each seems to show one thing. One thing may fill several groups.",
            len(audit.groups),
            [_several(audit, f"{len(group):,} images", group) for group in audit.groups[:_ON_PAGE]],
        ),
    ]
    if audit.skipped:
        table = [["cause"], *([problem] for problem in audit.skipped[:_ON_PAGE])]
        sections.append(Section(f"Images that cannot be read: {len(audit.skipped):,}", table=table))
    note = f"{len(audit.samples):,} images. These are a model's suggestions, and no file was changed."
    return sections_page(f"Audit of {audit.root.name}", note, sections)
