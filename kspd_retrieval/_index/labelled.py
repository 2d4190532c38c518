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
from .catalogue import LOOK_AHEAD, Catalogue
from .items import Listing, require_same_model
from .naming import Stored


def own_rows(catalogue: Catalogue, files: Sequence[Path | bytes]) -> np.ndarray:
    """For each file, the row of the image at its path, or else of one with its bytes, or -1."""
    rows = np.full(len(files), -1, np.int64)
    for start in range(0, len(files), LOOK_AHEAD):
        part = dict(enumerate(files[start : start + LOOK_AHEAD], start))
        spellings = {i: catalogue.spellings(absolute(file)) for i, file in part.items() if isinstance(file, Path)}
        catalogue.look_ahead("path", (os.fsencode(path) for paths in spellings.values() for path in paths))
        for i, paths in spellings.items():
            rows[i] = next((item.row for path in paths for item in catalogue.find("path", os.fsencode(path))), -1)
        digests = {i: digest_of(file) for i, file in part.items() if rows[i] < 0}
        catalogue.look_ahead("digest", digests.values())
        for i, digest in digests.items():
            rows[i] = next((item.row for item in catalogue.find("digest", digest)), -1)
    return rows


def stored_selves(catalogue: Catalogue, rows: np.ndarray) -> list[Stored | None]:
    """None for the row -1."""
    entries, vectors = catalogue.entries(rows), dict(zip(*catalogue.vectors(rows), strict=True))
    return [Stored(entries[row][2], vectors[row]) if row in entries else None for row in rows.tolist()]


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
        rows = own_rows(catalogue, [sample.path for sample in samples])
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
        sizes, selves = catalogue.class_sizes(), catalogue.entries(self.own_rows)
        own_labels = [selves[row][2] if row in selves else None for row in self.own_rows.tolist()]
        pairs = zip(self.labels, own_labels, strict=True)
        return np.array([sizes.get(label, 0) > (own == label) for label, own in pairs], bool)
