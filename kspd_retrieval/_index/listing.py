"""Reads DATA into the list of images that an index adds, or is calibrated or measured on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from .._console import say
from .._data import Dataset, DataSource, Sample, as_data, as_label, read_data, require_real_classes
from .._embedding import VectorFile
from .._errors import KSPDError
from .._files import absolute


@dataclass(frozen=True)
class Listing:
    """A listing is the images that one DATA contains, whatever form that DATA has.

    Attributes:
        root: The absolute path of DATA.
        split: The split that was chosen, or None for all of DATA.
        columns: The names of the columns, if DATA is a table.
        vectors: The file to read the embeddings from, if DATA is a `.npz` file.
    """

    root: Path
    split: str | None
    samples: Sequence[Sample]
    columns: Sequence[str] = ()
    vectors: VectorFile | None = None

    @classmethod
    def read(cls, data: DataSource, split: str | None, label: str | None = None, measured: bool = False) -> Self:
        """List the images of DATA, or of one split of it.

        Args:
            label: Give every image this label.
            measured: Whether the labels will be used to measure accuracy. DATA must then pass
                `require_real_classes`.
        """
        data = as_data(data)
        root = absolute(data)
        vectors = None
        if root.suffix.lower() == ".npz" and not root.is_dir():
            if split is not None:
                raise KSPDError(f"{data} has no splits. Choose the split when you write it with `kspd embed`.")
            vectors = VectorFile.read(root)
            dataset = Dataset(root, vectors.samples, [])
        else:
            dataset = read_data(data, split)
        if measured:
            require_real_classes(dataset)

        samples = dataset.samples
        if label is not None:
            samples = [replace(sample, label=as_label(label)) for sample in samples]
        if vectors is not None:
            vectors = replace(vectors, samples=samples)
        return cls(root, split, samples, dataset.columns, vectors)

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
        data = as_data(data)
        listing = cls.read(data, split, measured=True)
        if split is not None:
            return listing

        queries = [sample for sample in listing.samples if sample.role in ("query", "both")]
        if queries:
            say(f"Using the queries of {data}.")
            return replace(listing, split="query", samples=queries)
        for name in preferred:
            samples = [sample for sample in listing.samples if sample.split == name]
            if samples:
                say(f"Using the {name} split of {data}.")
                return replace(listing, split=name, samples=samples)
        return listing

    @property
    def source(self) -> bytes:
        """Identifies this DATA in `Item.source`: its path, then a zero byte and any split."""
        path = os.fsencode(self.root)
        if self.split:
            return path + b"\0" + self.split.encode()
        return path


def require_same_model(file: VectorFile, name: str) -> None:
    """Raise unless the embeddings in `file` come from the model that an index calls `name`."""
    if f"model-{file.fingerprint}" != name:
        raise KSPDError(
            f"{file.file} was written by another model than the index's. "
            "Build with the --model that wrote it, or embed again with the index itself as MODEL."
        )
