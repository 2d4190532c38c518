"""Telling which kind of DATA a path is, and saying how it was read."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .._console import say, warn
from .._errors import KSPDError, require_choice, require_count, unknown
from .._files import StrPath, absolute
from . import images, tables
from .folder import read_folder
from .layouts import read_layout
from .python_data import as_table
from .sample import ROLES_IN_SEARCH, SPLITS, Dataset, Sample, classes_of
from .tables_inside import with_tables_inside

DataSource = Any
"""A path, a `Data`, or a dataset in Python."""
_KINDS = "DATA is a folder of images, or a .csv table with the columns path and label."


@dataclass(frozen=True)
class Data:
    """A folder or a table, with a choice of how to read it. It can be given wherever DATA can.

    Args:
        columns: A table's columns for "path", "label", "split" or "id". An empty name means that it has none.
        depth: How many folders on the way to an image make its label, or "all". The default is the first alone.
        drop_copies: Leave out of the figures the val and test images whose bytes a training image has.

    Example:
        >>> kr.evaluate("runs/dogs", kr.Data("dogs.csv", columns={"path": "photo", "label": "kind"}))
    """

    root: StrPath
    columns: Mapping[str, str] = field(default_factory=dict)
    depth: int | Literal["all"] | None = None
    drop_copies: bool = False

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
    """A dataset in Python becomes a table on disk."""
    if isinstance(data, Data):
        return data
    return Data(data if isinstance(data, str | os.PathLike) else as_table(data))


def list_data(source: DataSource) -> Dataset:
    """`read_data`, with nothing said."""
    data = as_data(source)
    root = absolute(data)
    if root.is_dir():
        dataset = read_layout(root) or with_tables_inside(read_folder(root, data.depth), data.columns)
    elif not root.exists():
        raise KSPDError(f"{data} does not exist. {_KINDS}")
    elif root.suffix.lower() in images.EXTENSIONS:
        dataset = Dataset(root, [Sample(root)], [], kind="an image")
    elif root.suffix.lower() in tables.EXTENSIONS:
        dataset = tables.read_table(root, data.columns)
    else:
        raise KSPDError(f"Cannot read {data}. {_KINDS}")
    if not dataset.samples:
        raise KSPDError(f"{data} holds no images. {_KINDS}")
    return replace(dataset, drop_copies=data.drop_copies)


def part_of(sample: Sample) -> str | None:
    """Its split, or more exactly its role."""
    return {"both": "query and gallery"}.get(sample.role or "", sample.role) or sample.split


def summary(dataset: Dataset) -> str:
    """How DATA was read, in one line."""
    columns = ", ".join(_columns_of(dataset))
    kind = f"{dataset.kind} ({columns})" if columns else dataset.kind
    parts = Counter(filter(None, map(part_of, dataset.samples)))
    unlabelled = sum(sample.label is None for sample in dataset.samples)
    count, classes = len(dataset.samples), len(classes_of(dataset.samples))
    facts = [f"{count:,} {'image' if count == 1 else 'images'}"]
    facts += [f"{classes:,} {'class' if classes == 1 else 'classes'}"] if classes else []
    facts += [f"{unlabelled:,} with no label"] if unlabelled else []
    facts += [f"{count:,} in {part}" for part, count in parts.items()]
    return f"Read {dataset.root} as {kind}: {', '.join(facts)}."


def _columns_of(dataset: Dataset) -> list[str]:
    """Those that are not named after their roles."""
    renamed = {role: names for role, names in dataset.roles.items() if names != [role]}
    return [f"{role} from {repr(n[0]) if len(n) == 1 else f'{len(n)} columns'}" for role, n in renamed.items()]


def only_split(dataset: Dataset, split: str | None) -> Dataset:
    """`split` may also be "query" or "gallery". With None, all of the dataset."""
    if split is None:
        return dataset
    if not isinstance(split, str):
        raise KSPDError(f"split takes a name such as 'train', not {split!r}.")
    if role := ROLES_IN_SEARCH.get(split.lower()):
        samples = [sample for sample in dataset.samples if sample.role in (role, "both")]
    else:
        samples = dataset.split(SPLITS.get(split.lower(), split))
    if not samples:
        if present := {name for s in dataset.samples for name in (s.split, s.role) if name and name != "both"}:
            raise unknown(f"split of {dataset.root}:", split, present)
        raise KSPDError(f"{dataset.root} has no splits, so it has no {split!r}. Leave the split out.")
    kept = set(classes_of(samples))
    return replace(dataset, samples=samples, classes=[name for name in dataset.classes if name in kept])


def read_data(data: DataSource, split: str | None = None) -> Dataset:
    """List a folder, a table, a benchmark's layout or a single image, and say how. No image is opened."""
    dataset = list_data(data)
    if dataset.kind != "an image":
        say(summary(dataset))
    for note in dataset.notes:
        warn(note)
    return only_split(dataset, split)
