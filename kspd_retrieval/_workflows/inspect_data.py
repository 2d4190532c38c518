"""`kspd data`: showing how a data set is read, and what may be wrong with it."""

from collections import Counter
from typing import Any

import numpy as np

from .._console import some
from .._data import (
    Data,
    Dataset,
    Scenes,
    classes_of,
    copies_among,
    copies_note,
    describe_scenes,
    has_roles,
    list_data,
    part_of,
    stated_scenes,
    why_no_classes,
)
from .._files import box_of, file_of
from .._reports import aligned, image_count

_CLASSES_SHOWN = 10


def _problems(dataset: Dataset, scenes: Scenes) -> list[str]:
    problems = list(dataset.notes)
    if cause := why_no_classes(dataset):
        problems.append(cause)
    missing = [sample.path for sample in dataset.samples if not file_of(sample.path).is_file()]
    if missing:
        problems.append(f"{len(missing):,} files do not exist: {some(missing, 3)}.")
    train = dataset.split("train")
    measured = [*dataset.split("val"), *dataset.split("test")]
    if copies := copies_among(measured, train):
        problems.append(copies_note(copies))
    in_split = {
        name: scenes.numbers[[sample.split == name and not sample.role for sample in dataset.samples]]
        for name in ("train", "val", "test")
    }
    for name in ("val", "test"):
        if (shared := int(np.isin(in_split[name], in_split["train"]).sum())) > len(copies):
            problems.append(
                f"{shared:,} {name} images are from scenes that train has too, so their "
                "figures will be too good. Split by scene."
            )
    untrained = sorted(set(classes_of(measured)) - set(classes_of(train)))
    # Data that marks its queries and its gallery is expected to measure other classes.
    if train and untrained and not has_roles(dataset.samples):
        problems.append(
            f"{len(untrained):,} classes of the val or test split are missing from train: {some(untrained)}."
        )
    return problems


def inspect_data(data: Data) -> dict[str, Any]:
    """Returns the facts that `kspd data --json` prints. Unlike an audit, it decodes no image."""
    dataset = list_data(data)
    samples = dataset.samples
    sizes = Counter(sample.label for sample in samples)
    scenes = stated_scenes(samples)
    return {
        "root": str(dataset.root),
        "kind": dataset.kind,
        "images": len(samples),
        "boxes": sum(box_of(sample.path) is not None for sample in samples),
        "unlabelled": sizes[None],
        "splits": dict(Counter(filter(None, map(part_of, samples)))),
        "classes": {label: sizes[label] for label in dataset.classes},
        "columns": dict(dataset.roles),
        "other_columns": list(dict.fromkeys(name for sample in samples for name in sample.meta)),
        "scenes": {"count": scenes.count, "joined_by": scenes.joined_by},
        "problems": _problems(dataset, scenes),
    }


def _describe_classes(sizes: list[int]) -> str:
    """The number of classes and their sizes, such as "3, with 8 to 12 images each"."""
    if not sizes:
        return "0"
    smallest, largest = min(sizes), max(sizes)
    images = image_count(largest)
    if smallest < largest:
        images = f"{smallest:,} to {images}"
    if len(sizes) == 1:
        return f"1, with {images}"
    return f"{len(sizes):,}, with {images} each"


def as_text(facts: dict[str, Any]) -> str:
    """The result of `inspect_data` as a table, followed by the problems."""
    rows = [["read as", facts["kind"]], ["images", f"{facts['images']:,}"]]
    for split, count in facts["splits"].items():
        rows.append([f"  {split}", f"{count:,}"])
    for name in ("unlabelled", "boxes"):
        if facts[name]:
            rows.append([f"  {name}", f"{facts[name]:,}"])

    classes = facts["classes"]
    rows.append(["classes", _describe_classes(list(classes.values()))])
    for label, count in list(classes.items())[:_CLASSES_SHOWN]:
        rows.append([f"  {label}", f"{count:,}"])
    if len(classes) > _CLASSES_SHOWN:
        rows.append(["  ...", f"{len(classes) - _CLASSES_SHOWN:,} more, which --json lists"])

    found = (
        describe_scenes(**facts["scenes"])
        if facts["scenes"]["joined_by"]
        else "none stated; training looks for bursts in the pixels"
    )
    rows.append(["scenes", found])
    for role, names in facts["columns"].items():
        rows.append([f"{role} column", some(names)])
    if facts["other_columns"]:
        rows.append(["other columns", some(facts["other_columns"], 20)])
    problems = facts["problems"] or ["No problem was found."]
    return "\n".join([aligned(rows), "", *problems])
