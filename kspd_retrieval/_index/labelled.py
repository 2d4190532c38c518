"""Labelled queries, with which an index is calibrated and measured."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .._data import Sample, labelled
from .._embedding import Runner, embed_samples
from .._errors import KSPDError
from .._files import absolute, digest_of
from .catalogue import Catalogue, locate
from .items import Listing
from .naming import Stored
from .own_model import require_same_model


def _spellings(catalogue: Catalogue, path: Path) -> list[str]:
    """As it is, through its links, and as it was before the index moved."""
    home, here = catalogue.settings.home, absolute(path)
    spellings = [str(here), str(here.resolve())]
    if home != str(catalogue.folder) and here.drive == catalogue.folder.drive:
        spellings.append(os.path.normpath(Path(home, os.path.relpath(here, catalogue.folder))))
    return spellings


def own_row(catalogue: Catalogue, file: Path | bytes) -> int:
    """The row of the image at this path, or else of one with these bytes, or -1."""
    for spelling in _spellings(catalogue, file) if isinstance(file, Path) else ():
        for item in catalogue.items("path = ?", os.fsencode(spelling)):
            return item.row
    return next((item.row for item in catalogue.items("digest = ?", digest_of(file))), -1)


def stored_selves(catalogue: Catalogue, rows: np.ndarray) -> list[Stored | None]:
    """None for the row -1."""
    entries, vectors = catalogue.entries(rows), dict(zip(*catalogue.vectors(rows), strict=True))
    return [Stored(entries[row][2], vectors[row]) if row in entries else None for row in rows.tolist()]


def stored_images(catalogue: Catalogue) -> tuple[list[Sample], dict[Path, np.ndarray]]:
    """The index's labelled images, and their vectors."""
    items = list(catalogue.items("label IS NOT NULL"))
    paths = [item.file for item in items]
    if (home := catalogue.settings.home) != str(catalogue.folder):
        paths = [Path(locate(str(path), home, catalogue.folder)) for path in paths]
    vectors = catalogue.vectors_in_order(np.array([item.row for item in items], np.int64))
    samples = [Sample(path, item.label) for path, item in zip(paths, items, strict=True)]
    return samples, dict(zip(paths, vectors, strict=True))


@dataclass(frozen=True)
class Labelled:
    """`own_rows` has each image's row in the index, or -1. `skipped` counts those that could not be read.

    `model` names the model that embedded them, and `origin` their DATA and split.
    """

    samples: Sequence[Sample]
    vectors: np.ndarray
    own_rows: np.ndarray
    skipped: int = 0
    model: str = ""
    origin: str | None = None

    @classmethod
    def stored(cls, catalogue: Catalogue, rows: np.ndarray) -> Self:
        entries = catalogue.entries(rows)
        samples = [Sample(Path(entries[row][1]), entries[row][2]) for row in rows.tolist()]
        return cls(samples, catalogue.vectors_in_order(rows), rows)

    @classmethod
    def embed(cls, catalogue: Catalogue, listing: Listing, runner_of: Callable[[str], Runner]) -> Self:
        settings, skipped = catalogue.settings, list[str]()
        if not (wanted := labelled(listing.samples)):
            raise KSPDError(
                f"{listing.root} has no labels. Put each class in a sub-folder, or give a table a `label` column."
            )
        if listing.vectors is None:
            chunks = list(embed_samples(runner_of(settings.model), wanted, skipped))
        else:
            require_same_model(listing.vectors, settings.model)
            chunks = list(listing.vectors.chunks(settings.dim))
        pairs = [pair for chunk in chunks for pair in zip(*chunk, strict=True) if pair[0].label is not None]
        if not pairs:
            raise KSPDError(f"None of the images in {listing.root} could be read.")
        samples, vectors = zip(*pairs, strict=True)
        rows = np.array([own_row(catalogue, sample.path) for sample in samples])
        return cls(samples, np.stack(vectors), rows, len(skipped), settings.model, os.fsdecode(listing.source))

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> np.ndarray:
        return np.array([sample.label for sample in self.samples], object)

    def only(self, kept: np.ndarray) -> Self:
        samples = [self.samples[i] for i in np.flatnonzero(kept).tolist()]
        return replace(self, samples=samples, vectors=self.vectors[kept], own_rows=self.own_rows[kept])

    def known_to(self, catalogue: Catalogue) -> np.ndarray:
        """For each image, whether the index has another with its label."""
        rows = {label: catalogue.rows("label = ? LIMIT 2", label).tolist() for label in set(self.labels)}
        pairs = zip(self.labels, self.own_rows.tolist(), strict=True)
        return np.array([any(row != own for row in rows[label]) for label, own in pairs], bool)
