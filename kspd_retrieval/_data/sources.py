"""Telling which kind of DATA a path is."""

from dataclasses import replace

from .._errors import KSPDError, unknown
from .._files import StrPath, absolute
from . import images, table
from .folder import read_folder
from .layouts import read_layout
from .sample import SPLITS, Dataset, Sample, classes_of


def read_data(data: StrPath, split: str | None = None) -> Dataset:
    """List a folder, a table, a benchmark's layout or a single image. No image is opened."""
    root = absolute(data)
    kinds = "DATA is a folder of images, or a .csv table with the columns path and label."
    if root.is_dir():
        dataset = read_layout(root) or read_folder(root)
    elif not root.exists():
        raise KSPDError(f"{data} does not exist. {kinds}")
    elif root.suffix.lower() in images.EXTENSIONS:
        dataset = Dataset(root, [Sample(root)], [])
    elif root.suffix.lower() in table.EXTENSIONS:
        dataset = table.read_table(root)
    else:
        raise KSPDError(f"Cannot read {data}. {kinds}")
    if not dataset.samples:
        raise KSPDError(f"{data} holds no images. {kinds}")
    if split is None:
        return dataset

    samples = dataset.split(SPLITS.get(split.lower(), split))
    if not samples:
        if present := {sample.split for sample in dataset.samples if sample.split}:
            raise unknown(f"split of {data}:", split, present)
        raise KSPDError(f"{data} has no splits, so it has no {split!r}. Leave the split out.")
    kept = set(classes_of(samples))
    return replace(dataset, samples=samples, classes=[name for name in dataset.classes if name in kept])
