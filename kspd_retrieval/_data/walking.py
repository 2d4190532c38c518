"""Listing the images in folders, without the clutter that systems leave there."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .._models import CATALOGUE
from .images import EXTENSIONS

COPIES = "added-images"  # The folder in which an index keeps its own copies of images.
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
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


def walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link back up the tree.
        return
    images, folders = listing(folder)
    yield from images
    for below in folders:
        yield from walk(below, above | {real})


def images_within(folder: Path, depth: int) -> Iterator[Path]:
    """Up to `depth` folders down, in those that may be read."""
    with suppress(OSError):
        images, folders = listing(folder)
        yield from images
        for below in folders if depth else ():
            yield from images_within(below, depth - 1)
