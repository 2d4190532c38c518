"""Telling which kind of DATA a path is, and saying how it was read."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .._console import say, warn
from .._errors import KSPDError, require_choice, require_count, unknown
from .._files import StrPath, absolute, is_address
from .._models import CATALOGUE
from . import images, tables
from .annotations import is_annotation, read_annotation, with_annotations
from .exported import EMBEDDINGS, export_around, read_export
from .folder import read_folder
from .layouts import read_layout
from .python_data import as_table, is_from_python
from .sample import ROLES_IN_SEARCH, SPLITS, Dataset, Sample, classes_of
from .tables_inside import with_tables_inside

DataSource = Any
"""A path, a `Data`, or a dataset in Python."""
_KINDS = (
    "DATA is a folder of images, a .csv or .xlsx table with the columns path and label, or COCO, YOLO or VOC files."
)


@dataclass(frozen=True)
class Data:
    """A folder or a table, with options for reading it. Use it wherever DATA is taken.

    Args:
        root: The folder or the table.
        columns: Which of a table's columns is the "path", "label", "split" or "id", such as
            `{"label": "breed"}`. An empty name says that the table has no such column.
        depth: How many levels of folders make up a label, or "all". With 2, the image
            `fruit/kiwi/1.jpg` has the label `fruit/kiwi`. The default is 1.
        drop_copies: Whether to leave exact copies of training or gallery images out of the figures. By default
            they are left out, except from a benchmark's official layout.

    Raises:
        KSPDError: If `columns` or `depth` is invalid.

    Example:
        >>> metrics = kr.evaluate("runs/photos", kr.Data("photos", drop_copies=False))
    """

    root: StrPath
    columns: Mapping[str, str] = field(default_factory=dict)
    depth: int | Literal["all"] | None = None
    drop_copies: bool | None = None

    def __post_init__(self) -> None:
        absolute(self.root)
        if not isinstance(self.columns, Mapping) or not all(isinstance(name, str) for name in self.columns.values()):
            raise KSPDError(f"columns takes roles with names, such as {{'label': 'breed'}}, not {self.columns!r}.")
        for role in self.columns:
            require_choice("role of a column", role, tables.ROLES)
        if self.depth not in ("all", None):
            require_count('The depth is "all", or it', self.depth)

    def __fspath__(self) -> str:
        return os.fspath(self.root)

    __str__ = __fspath__


def as_data(data: DataSource) -> Data:
    """Return `data` as a `Data`. A dataset in Python is first written to disk as a table."""
    if isinstance(data, Data):
        return data
    return Data(data if isinstance(data, str | os.PathLike) else as_table(data))


def list_data(source: DataSource) -> Dataset:
    """List the images of DATA as `read_data` does, but print nothing."""
    data = as_data(source)
    root = absolute(data)
    if is_address(root) or (root / CATALOGUE).is_file():
        from .._index import dataset_of_index

        dataset = dataset_of_index(root)
    elif export := export_around(root) if root.name != EMBEDDINGS else None:
        dataset = read_export(export)
    elif root.is_dir():
        dataset = read_layout(root) or with_annotations(with_tables_inside(read_folder(root, data.depth), data.columns))
    elif not root.exists():
        raise KSPDError(f"{data} does not exist. {_KINDS}")
    elif root.suffix.lower() in images.EXTENSIONS:
        dataset = Dataset(root, [Sample(root)], [], kind="an image")
    elif is_annotation(root):
        dataset = read_annotation(root)
    elif root.suffix.lower() in tables.EXTENSIONS:
        dataset = tables.read_table(root, data.columns)
    else:
        raise KSPDError(f"Cannot read {data}. {_KINDS}")
    if not dataset.samples:
        raise KSPDError(f"{data} holds no images. {_KINDS}")
    return dataset if data.drop_copies is None else replace(dataset, drop_copies=data.drop_copies)


def part_of(sample: Sample) -> str | None:
    """Return the sample's role in a search ("query", "gallery" or both), or else its split."""
    if sample.role == "both":
        return "query and gallery"
    return sample.role or sample.split


def summary(dataset: Dataset) -> str:
    """Say in one line how DATA was read."""
    kind = dataset.kind
    if columns := _renamed_columns(dataset):
        kind += f" ({', '.join(columns)})"

    count = len(dataset.samples)
    facts = [f"{count:,} {'image' if count == 1 else 'images'}"]
    if classes := len(classes_of(dataset.samples)):
        facts.append(f"{classes:,} {'class' if classes == 1 else 'classes'}")
    if unlabelled := sum(sample.label is None for sample in dataset.samples):
        facts.append(f"{unlabelled:,} with no label")
    parts = Counter(map(part_of, dataset.samples))
    facts += [f"{size:,} in {part}" for part, size in parts.items() if part]
    if is_from_python(dataset.root):  # The path of its table would mean nothing to the user.
        return f"Read the dataset: {', '.join(facts)}."
    return f"Read {dataset.root} as {kind}: {', '.join(facts)}."


def _renamed_columns(dataset: Dataset) -> list[str]:
    """Describe each role whose column has another name, as in "label from 'breed'"."""
    described = []
    for role, names in dataset.roles.items():
        if len(names) != 1:
            described.append(f"{role} from {len(names)} columns")
        elif names != [role]:
            described.append(f"{role} from {names[0]!r}")
    return described


def only_split(dataset: Dataset, split: str | None) -> Dataset:
    """Keep one split, which may also be "query" or "gallery". None keeps everything."""
    if split is None:
        return dataset
    if not isinstance(split, str):
        raise KSPDError(f"split takes a name such as 'train', not {split!r}.")
    if role := ROLES_IN_SEARCH.get(split.lower()):
        samples = [sample for sample in dataset.samples if sample.role in (role, "both")]
    else:
        samples = dataset.split(SPLITS.get(split.lower(), split))
    if not samples:
        names = {name for sample in dataset.samples for name in (sample.split, sample.role)}
        if present := {name for name in names if name and name != "both"}:
            raise unknown(f"split of {dataset.root}:", split, present)
        raise KSPDError(f"{dataset.root} has no splits, so it has no {split!r}. Leave the split out.")
    kept = set(classes_of(samples))
    return replace(dataset, samples=samples, classes=[name for name in dataset.classes if name in kept])


def read_data(data: DataSource, split: str | None = None) -> Dataset:
    """List the images of DATA, and print how it was read. No image is decoded."""
    dataset = list_data(data)
    if dataset.kind != "an image":
        say(summary(dataset))
    for note in dataset.notes:
        warn(note)
    return only_split(dataset, split)
