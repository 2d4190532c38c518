"""Reads DATA into the list of images that an index adds, or is calibrated or measured on."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from .._console import say
from .._data import (
    ClassTable,
    Dataset,
    DataSource,
    Sample,
    as_data,
    as_label,
    classes_in_export,
    export_around,
    read_data,
    require_real_classes,
    without_false_classes,
)
from .._embedding import OwnVectors, VectorFile
from .._errors import KSPDError
from .._files import StrPath, absolute
from .._models import NO_MODEL
from .model import fingerprint_in


@dataclass(frozen=True)
class Listing:
    """A listing is the images that one DATA contains, whatever form that DATA has.

    Attributes:
        root: The absolute path of DATA.
        split: The split that was chosen, or None for all of DATA.
        columns: The names of the columns, if DATA is a table.
        vectors: Where to read the embeddings, if DATA has them in place of images.
        classes, owned: See `Dataset`.
    """

    root: Path
    split: str | None
    samples: Sequence[Sample]
    columns: Sequence[str] = ()
    vectors: VectorFile | OwnVectors | None = None
    classes: ClassTable | None = None
    owned: Collection[Path] = ()

    @classmethod
    def read(cls, data: DataSource, split: str | None, measured: bool = False) -> Self:
        """List the images of DATA, or of one split of it.

        Args:
            measured: Whether the labels will be used to measure accuracy. DATA must then pass
                `require_real_classes`.
        """
        root = absolute(data) if isinstance(data, str | os.PathLike) else Path("an array")
        vectors: VectorFile | OwnVectors | None = OwnVectors.in_data(
            root if isinstance(data, str | os.PathLike) else data
        )
        if not vectors and root.suffix.lower() == ".npz" and not root.is_dir():
            vectors = VectorFile.read(root)
            normal = [replace(sample, label=as_label(sample.label or "")) for sample in vectors.samples]
            vectors = replace(vectors, samples=normal)
        if vectors:
            if split is not None:
                raise KSPDError(f"{root} has no splits. Choose the split when you write it with `kspd embed`.")
            export = export_around(root)
            dataset = Dataset(root, vectors.samples, [], class_table=classes_in_export(export) if export else None)
        else:
            root, dataset = absolute(data := as_data(data)), read_data(data, split)
        if measured:
            require_real_classes(dataset)
        dataset = without_false_classes(dataset)
        return cls(root, split, dataset.samples, dataset.columns, vectors, dataset.class_table, dataset.owned)

    @classmethod
    def of_queries(cls, data: object, split: str | None, preferred: Sequence[str] = ("test", "val")) -> Self:
        """List the images of DATA on which to calibrate or measure an index.

        Without `split`, it takes the images that DATA marks as queries. If there are none, it takes
        the first of the `preferred` splits that DATA has, and otherwise all of DATA.
        """
        if data is None:
            raise KSPDError(
                f"The split {split!r} was given without DATA to take it from. Give a folder, a table or a .npz file."
            )
        listing = cls.read(data, split, measured=True)
        if isinstance(listing.vectors, OwnVectors) and not listing.vectors.has_ids:  # They are not the index's rows.
            samples = [replace(sample, path=Path(f"query-{sample.id}")) for sample in listing.samples]
            return replace(listing, samples=samples, vectors=replace(listing.vectors, samples=samples))
        if split is not None:
            return listing

        shown = data if isinstance(data, str | os.PathLike) else "the dataset"
        queries = [sample for sample in listing.samples if sample.role in ("query", "both")]
        if queries:
            say(f"Using the queries of {shown}.")
            return replace(listing, split="query", samples=queries)
        for name in preferred:
            samples = [sample for sample in listing.samples if sample.split == name]
            if samples:
                say(f"Using the {name} split of {shown}.")
                return replace(listing, split=name, samples=samples)
        return listing

    @property
    def name(self) -> str:
        """Identifies this DATA: its path, then a zero byte and any split."""
        return f"{self.root}\0{self.split}" if self.split else str(self.root)

    def renamed(self, present: Mapping[str | None, str]) -> Self:
        """Return the listing with each former label of a class replaced by its present one."""
        if not present:
            return self
        samples = [replace(sample, label=present.get(sample.label, sample.label)) for sample in self.samples]
        return replace(self, samples=samples, vectors=self.vectors and replace(self.vectors, samples=samples))

    def require_model(self, name: str) -> None:
        """Raise if DATA is embeddings, and they are not from the model that an index calls `name`."""
        if self.vectors and NO_MODEL == self.vectors.fingerprint != fingerprint_in(name):
            raise KSPDError(
                f"{self.root} holds vectors of your own, which only an index with no model takes. "
                "Build one from them, and leave --model out."
            )
        if self.vectors and self.vectors.fingerprint != fingerprint_in(name):
            raise KSPDError(
                f"{self.root} was written by another model than the index's. "
                "Build with the --model that wrote it, or embed again with the index itself as MODEL."
            )


def vectors_in(file: StrPath) -> np.ndarray:
    """Return the rows of a `.npy` or `.npz` file, at unit length."""
    vectors = Listing.read(file, None).vectors
    assert vectors
    return np.concatenate([rows for _, rows in vectors.chunks(vectors.dim)])
