"""How DATA is read, in full."""

from collections import Counter
from typing import Any

from .._console import some
from .._data import Data, classes_of, copies_among, copies_note, has_roles, list_data, part_of, why_no_classes
from .._files import box_of, file_of
from .._reports import aligned

_CLASSES_SHOWN = 10


def inspect_data(data: Data) -> dict[str, Any]:
    """It decodes no image. `kspd audit` does."""
    dataset = list_data(data)
    samples, problems = dataset.samples, [*dataset.notes, *filter(None, [why_no_classes(dataset)])]
    if missing := [sample.path for sample in samples if not file_of(sample.path).is_file()]:
        problems.append(f"{len(missing):,} files do not exist: {some(missing, 3)}.")
    train, measured = dataset.split("train"), [*dataset.split("val"), *dataset.split("test")]
    if copies := copies_among(measured, train):
        problems.append(copies_note(copies))
    new = sorted(set(classes_of(measured)) - set(classes_of(train)))
    if train and new and not has_roles(samples):
        problems.append(f"{len(new):,} classes are measured but not in train: {some(new)}.")
    sizes = Counter(sample.label for sample in samples)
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
        "problems": problems,
    }


def as_text(facts: dict[str, Any]) -> str:
    counts = sorted(facts["classes"].values())
    rows = [["read as", facts["kind"]], ["images", f"{facts['images']:,}"]]
    rows += [[f"  {name}", f"{count:,}"] for name, count in facts["splits"].items()]
    rows += [[f"  {name}", f"{facts[name]:,}"] for name in ("unlabelled", "boxes") if facts[name]]
    rows.append(["classes", f"{len(counts):,}" + (f", of {counts[0]:,} to {counts[-1]:,} images" if counts else "")])
    rows += [[f"  {name}", f"{count:,}"] for name, count in list(facts["classes"].items())[:_CLASSES_SHOWN]]
    rows += [["  ...", "--json lists all"]] if len(counts) > _CLASSES_SHOWN else []
    rows += [[f"{role} column", some(names)] for role, names in facts["columns"].items()]
    rows += [["other columns", some(facts["other_columns"], 20)]] if facts["other_columns"] else []
    return "\n".join([aligned(rows), "", *(facts["problems"] or ["No problem was found."])])
