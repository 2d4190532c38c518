"""Embeds the labelled queries on which an index is calibrated or measured.

A query may itself be one of the index's images. The row of that image is the query's "own row".
It is left out when the query is answered, since the query would otherwise simply find itself.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .._data import Sample, labelled
from .._embedding import Runner, embed_samples
from .._errors import KSPDError
from .._files import absolute, digest_of
from .catalogue import LOOK_AHEAD, Catalogue, Key
from .listing import Listing, require_same_model
from .naming import StoredQuery


def find_own_rows(catalogue: Catalogue, files: Sequence[Path | bytes]) -> np.ndarray:
    """Return each file's row in the index, or -1. It looks by path first, and then by content."""
    rows = np.full(len(files), -1, np.int64)
    for start in range(0, len(files), LOOK_AHEAD):
        batch = dict(enumerate(files[start : start + LOOK_AHEAD], start))

        spellings: dict[int, list[bytes]] = {}
        for i, file in batch.items():
            if isinstance(file, Path):
                spellings[i] = [os.fsencode(path) for path in catalogue.spellings(absolute(file))]
        catalogue.look_ahead("path", (path for paths in spellings.values() for path in paths))
        for i, paths in spellings.items():
            rows[i] = _first_row(catalogue, "path", paths)

        digests = {i: digest_of(file) for i, file in batch.items() if rows[i] < 0}
        catalogue.look_ahead("digest", digests.values())
        for i, digest in digests.items():
            rows[i] = _first_row(catalogue, "digest", [digest])
    return rows


def _first_row(catalogue: Catalogue, key: Key, values: Iterable[str | bytes | None]) -> int:
    """Return the row of the first item that has one of these values, or -1."""
    for value in values:
        if item := next(catalogue.find(key, value), None):
            return item.row
    return -1


def _stored_labels(catalogue: Catalogue, rows: np.ndarray) -> dict[int, str | None]:
    return {row: label for row, (_, _, label, _) in catalogue.entries(rows).items()}


def stored_queries(catalogue: Catalogue, own_rows: np.ndarray) -> list[StoredQuery | None]:
    """Return the label and the vector that are stored at each row, or None for the row -1."""
    label_of = _stored_labels(catalogue, own_rows)
    found_rows, vectors = catalogue.vectors(own_rows)
    vector_of = dict(zip(found_rows, vectors, strict=True))
    stored: list[StoredQuery | None] = []
    for row in own_rows.tolist():
        if row in label_of:
            stored.append(StoredQuery(label_of[row], vector_of[row]))
        else:
            stored.append(None)
    return stored


@dataclass(frozen=True)
class Labelled:
    """Labelled images with their embeddings, to be used as queries.

    Attributes:
        vectors: The embeddings, (images, dim).
        own_rows: Each image's row in the index, or -1 if it is not in the index.
        skipped: How many images could not be read.
        model: The name of the model that embedded the images.
        origin: The DATA and the split that they came from. See `Listing.source`.
    """

    samples: Sequence[Sample]
    vectors: np.ndarray
    own_rows: np.ndarray
    skipped: int = 0
    model: str = ""
    origin: str | None = None

    @classmethod
    def stored(cls, catalogue: Catalogue, rows: np.ndarray) -> Self:
        """Read the index's own images at these rows."""
        entries = catalogue.entries(rows)
        samples = []
        for row in rows.tolist():
            _, path, label, _ = entries[row]
            samples.append(Sample(Path(path), label))
        return cls(samples, catalogue.vectors_in_order(rows), rows)

    @classmethod
    def embed(cls, catalogue: Catalogue, listing: Listing, runner_of: Callable[[str], Runner]) -> Self:
        """Embed the listing's labelled images. `runner_of` takes the name of the index's model."""
        settings = catalogue.settings
        wanted = labelled(listing.samples)
        if not wanted:
            raise KSPDError(
                f"{listing.root} has no labels. Put each class in a sub-folder, or give a table a `label` column."
            )
        skipped: list[str] = []
        if listing.vectors is None:
            chunks = embed_samples(runner_of(settings.model), wanted, skipped)
        else:
            require_same_model(listing.vectors, settings.model)
            chunks = listing.vectors.chunks(settings.dim)

        samples, vectors = [], []
        for chunk_samples, chunk_vectors in chunks:
            for sample, vector in zip(chunk_samples, chunk_vectors, strict=True):
                if sample.label is not None:  # A `.npz` file yields its unlabelled images too.
                    samples.append(sample)
                    vectors.append(vector)
        if not samples:
            raise KSPDError(f"None of the images in {listing.root} could be read.")
        own_rows = find_own_rows(catalogue, [sample.path for sample in samples])
        origin = os.fsdecode(listing.source)
        return cls(samples, np.stack(vectors), own_rows, len(skipped), settings.model, origin)

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def labels(self) -> np.ndarray:
        return np.array([sample.label for sample in self.samples], object)

    def only(self, kept: np.ndarray) -> Self:
        """Return the images for which the mask `kept` is true."""
        samples = [self.samples[i] for i in np.flatnonzero(kept).tolist()]
        return replace(self, samples=samples, vectors=self.vectors[kept], own_rows=self.own_rows[kept])

    def known_to(self, catalogue: Catalogue) -> np.ndarray:
        """Return for each image whether the index has another image with its label."""
        sizes = catalogue.class_sizes()
        stored_labels = _stored_labels(catalogue, self.own_rows)
        known = []
        for label, row in zip(self.labels, self.own_rows.tolist(), strict=True):
            others = sizes.get(label, 0)
            if stored_labels.get(row) == label:
                others -= 1
            known.append(others > 0)
        return np.array(known, bool)
