"""DATA as a folder: sub-folders are labels, and `train/`, `val/` and `test/` are splits."""

import os
from collections.abc import Iterator
from pathlib import Path

from .._console import some, warn
from .._models import CATALOGUE
from .images import EXTENSIONS
from .sample import SPLITS, Dataset, Sample, as_label, classes_of

COPIES = "added-images"  # The folder in which an index keeps its own copies of images.
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def _listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """A folder's images and sub-folders, in an order that is the same on every system."""
    images, folders = [], []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            if entry.name == COPIES and (folder / CATALOGUE).exists():
                continue
            path = folder / entry.name
            if entry.is_dir():
                folders.append(path)
            elif path.suffix.lower() in EXTENSIONS:
                images.append(path)
    return images, folders


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back up the tree.
        return
    images, folders = _listing(folder)
    yield from images
    for below in folders:
        yield from _walk(below, above | {real})


def _classes_in(folder: Path, split: str | None) -> Iterator[Sample]:
    images, folders = _listing(folder)
    yield from (Sample(path, None, split) for path in images)
    above = frozenset([folder.resolve()])
    for class_folder in folders:
        label = as_label(class_folder.name)
        yield from (Sample(path, label, split) for path in _walk(class_folder, above))


def read_folder(root: Path) -> Dataset:
    """An image's label is the first folder on the way to it; deeper folders only hold it."""
    images, folders = _listing(root)
    splits = [folder for folder in folders if folder.name.lower() in SPLITS]
    others = [folder for folder in folders if folder not in splits]
    # Beside `car/` and `bus/`, a `train/` that holds no folders is a class.
    if not splits or (others and not any(_listing(folder)[1] for folder in splits)):
        samples = list(_classes_in(root, None))
    else:
        samples = [sample for folder in splits for sample in _classes_in(folder, SPLITS[folder.name.lower()])]
        if outside := images + [folder for folder in others if any(_walk(folder, frozenset()))]:
            warn(f"Passed over {some([path.name for path in outside])}: {root} has splits, and these are in none.")
    return Dataset(root, samples, classes_of(samples))
