"""Lists the images in folders, and skips the clutter that operating systems leave there."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._models import CATALOGUE
from .images import EXTENSIONS

COPIES = "added-images"  # The folder in which an index keeps its own copies of images.
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


class Contents(NamedTuple):
    images: list[Path]
    folders: list[Path]


def listing(folder: Path, suffixes: Collection[str] = EXTENSIONS) -> Contents:
    """Return a folder's images, or other files, and its sub-folders, in an order that is the same on every system."""
    images, folders = [], []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in _CLUTTER:
                continue
            # An index that lies among the photographs must not add its copies to them.
            if entry.name == COPIES and (folder / CATALOGUE).exists():
                continue
            if entry.is_dir():
                folders.append(folder / entry.name)
            elif entry.name[entry.name.rfind(".") :].lower() in suffixes:
                images.append(folder / entry.name)
    return Contents(images, folders)


def walk(
    folder: Path, suffixes: Collection[str] = EXTENSIONS, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yield every image under `folder`, or every file with one of these suffixes, following links."""
    resolved = folder.resolve()
    if resolved in ancestors:  # A link back up the tree would be followed for ever.
        return
    images, folders = listing(folder, suffixes)
    yield from images
    for subfolder in folders:
        yield from walk(subfolder, suffixes, ancestors | {resolved})


def images_within(folder: Path, depth: int) -> Iterator[Path]:
    """Yield the images up to `depth` folders down. Folders that cannot be read are skipped."""
    with suppress(OSError):
        images, folders = listing(folder)
        yield from images
        if depth > 0:
            for subfolder in folders:
                yield from images_within(subfolder, depth - 1)
