"""Presenting an audit's findings as JSON, as text and as an HTML page."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._console import some
from .._data import read_image
from .._errors import KSPDError
from .._files import file_of
from .._reports import Card, Row, Section, as_settings, isolated, sections_page
from .._search.suspects import Suspect
from .audit import Audit

# How many findings of each kind are shown.
_IN_TEXT = 5
_ON_PAGE = 100
_PICTURES_IN_A_ROW = 12


def _paths(audit: Audit, positions: Iterable[int]) -> list[str]:
    return [str(audit.samples[position].path) for position in positions]


def _splits(audit: Audit, positions: Iterable[int]) -> list[str]:
    splits = [audit.samples[position].split for position in positions]
    return sorted({split for split in splits if split})


def _spans_splits(audit: Audit, positions: Iterable[int]) -> bool:
    return len(_splits(audit, positions)) > 1


def _has_labels(audit: Audit) -> bool:
    return any(sample.label is not None for sample in audit.samples)


def as_json(audit: Audit) -> dict[str, Any]:
    mislabelled = []
    for suspect in audit.mislabelled:
        sample = audit.samples[suspect.position]
        mislabelled.append(
            {
                "path": str(sample.path),
                "label": sample.label,
                "suggested": suspect.suggested,
                "score": suspect.score,
            }
        )
    across_splits = [copies for copies in audit.duplicates if _spans_splits(audit, copies)]
    return {
        "images": len(audit.samples),
        "mislabelled": mislabelled,
        "duplicates": [_paths(audit, copies) for copies in audit.duplicates],
        "across_splits": [_paths(audit, copies) for copies in across_splits],
        "outliers": _paths(audit, audit.outliers),
        "groups": [_paths(audit, group) for group in audit.groups],
        "skipped": list(audit.skipped),
    }


def as_text(audit: Audit) -> str:
    """The number of findings of each kind that applies to these images, and the first few of each."""
    found = as_json(audit)
    suspects = [
        f"{suspect['path']} is labelled {suspect['label']}, but looks like {suspect['suggested']}"
        for suspect in found["mislabelled"]
    ]
    groups = [f"{len(paths):,} images that look like {paths[0]}" for paths in found["groups"]]
    findings = {}
    if _has_labels(audit):
        findings["Likely wrong labels"] = suspects
    findings["Sets of duplicates"] = [some(paths, 3) for paths in found["duplicates"]]
    if _spans_splits(audit, range(len(audit.samples))):
        findings["Sets of duplicates that span splits"] = [some(paths, 3) for paths in found["across_splits"]]
    findings["Outliers (images unlike the rest)"] = found["outliers"]
    if any(sample.label is None for sample in audit.samples):
        findings["Groups of similar unlabelled images"] = groups
    lines = []
    for heading, items in findings.items():
        lines.append(f"{heading}: {len(items):,}")
        lines += [f"  {item}" for item in items[:_IN_TEXT]]
        if len(items) > _IN_TEXT:
            lines.append(f"  ... and {len(items) - _IN_TEXT:,} more")
    return "\n".join(lines)


def _card(audit: Audit, position: int, *lines: str, is_query: bool = False) -> Card:
    sample = audit.samples[position]
    folder = audit.root if audit.root.is_dir() else audit.root.parent
    path = sample.path.relative_to(folder) if sample.path.is_relative_to(folder) else sample.path
    return Card(sample.path, sample.label or "", [*lines, str(path)], is_query)


def _suspect_row(audit: Audit, suspect: Suspect, labels: np.ndarray) -> Row:
    """The suspect, its nearest image in the suggested class, and its nearest in its own class that is not its copy."""
    label, is_copy = labels[suspect.position], audit.picture_ids == audit.picture_ids[suspect.position]
    cards = [_card(audit, suspect.position, f"looks like {isolated(suspect.suggested)}", is_query=True)]
    for witnesses, caption in (
        (labels == suspect.suggested, "the nearest of that class"),
        ((labels == label) & ~is_copy, "the nearest of its own class"),
    ):
        members = np.flatnonzero(witnesses)
        if len(members):
            cards.append(
                _card(audit, members[(audit.vectors[members] @ audit.vectors[suspect.position]).argmax()], caption)
            )
    return Row("", cards)


def _measured(path: Path) -> tuple[int, str]:
    """Return an image's number of pixels, and a caption with its sizes."""
    try:
        (width, height), size = read_image(path).size, file_of(path).stat().st_size
    except (KSPDError, OSError):
        return 0, ""
    return width * height, f"{width:,} x {height:,} px, {size / 1000:,.0f} kB"


def _picture_row(audit: Audit, heading: str, positions: np.ndarray) -> Row:
    if len(positions) > _PICTURES_IN_A_ROW:
        heading += f" (the first {_PICTURES_IN_A_ROW} are shown)"
    return Row(heading, [_card(audit, position) for position in positions[:_PICTURES_IN_A_ROW]])


def _copies_row(audit: Audit, positions: np.ndarray) -> Row:
    are_identical = len(set(audit.first_with_bytes[positions])) == 1
    kind = "identical files" if are_identical else "near copies"
    facts = [f"{len(positions)} {kind}"]
    splits = _splits(audit, positions)
    if len(splits) > 1:
        facts.append(f"in {' and '.join(splits)}")
    if len({audit.samples[position].label for position in positions}) > 1:
        facts.append("under different labels")
    if len(positions) > _PICTURES_IN_A_ROW:
        facts.append(f"of which {_PICTURES_IN_A_ROW} are shown")
    sizes = {position: _measured(audit.samples[position].path) for position in positions[:_PICTURES_IN_A_ROW]}
    largest_first = sorted(sizes, key=lambda position: -sizes[position][0])
    return Row(", ".join(facts), [_card(audit, position, sizes[position][1]) for position in largest_first])


def _section(heading: str, note: str, count: int, rows: Sequence[Row]) -> Section:
    if count == 0:
        return Section(f"{heading}: none")
    if count > _ON_PAGE:
        note += f" The first {_ON_PAGE} are shown, and --json lists them all."
    return Section(f"{heading}: {count:,}", note, rows)


def _verdict(audit: Audit) -> str:
    counts = {"likely wrong labels": len(audit.mislabelled), "sets of duplicates": len(audit.duplicates)}
    counts |= {"outliers": len(audit.outliers), "unreadable images": len(audit.skipped)}
    found = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)
    return f"There is something to look at: {found}." if found else "No wrong label, duplicate or outlier was found."


def as_page(audit: Audit, settings: Mapping[str, object]) -> str:
    labels = np.array([sample.label for sample in audit.samples], object)
    duplicates = sorted(audit.duplicates, key=lambda copies: not _spans_splits(audit, copies))
    about_duplicates = "Each set holds the same picture, perhaps resized or compressed again. The largest comes first."
    if any(_spans_splits(audit, copies) for copies in duplicates):
        about_duplicates += " Sets that span splits come first, because they inflate a model's test scores."
    group_rows = [
        _picture_row(audit, f"Group {number}: {len(group):,} images", group)
        for number, group in enumerate(audit.groups[:_ON_PAGE], start=1)
    ]
    sections = [
        _section(
            "Likely wrong labels",
            "The likeliest mistakes come first. Further down, most images are merely hard to tell "
            "apart. Each suspect has a blue frame. It is followed by its nearest image in the "
            "class that it looks like, and then by its nearest image in its own class.",
            len(audit.mislabelled),
            [_suspect_row(audit, suspect, labels) for suspect in audit.mislabelled[:_ON_PAGE]],
        ),
        _section(
            "Duplicates",
            about_duplicates,
            len(duplicates),
            [_copies_row(audit, copies) for copies in duplicates[:_ON_PAGE]],
        ),
        _section(
            "Outliers",
            "These images are unlike the rest. The strangest comes first.",
            len(audit.outliers),
            [Row("", [_card(audit, position) for position in audit.outliers[:_ON_PAGE]])],
        ),
        _section(
            "Groups of unlabelled images",
            "Each group seems to show one kind of thing. One kind is often split over several groups.",
            len(audit.groups),
            group_rows,
        ),
    ]
    if not _has_labels(audit):
        del sections[0]  # No label can be wrong.
    if audit.skipped:
        table = [["cause"], *([problem] for problem in audit.skipped[:_ON_PAGE])]
        sections.append(Section(f"Images that cannot be read: {len(audit.skipped):,}", table=table))
    note = (
        f"The audit looked at {len(audit.samples):,} images. "
        "Its findings are a model's suggestions, and no file was changed."
    )
    return sections_page(f"Audit of {audit.root.name}", _verdict(audit), note, sections, as_settings(settings))
