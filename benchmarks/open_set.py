"""An index as a shop uses it: some classes trained the model, some are added later, and some it never learns.

The classes are numbered in sorted order. The even ones fit the head, and have all their train images in the index.
Classes 1, 5, 9, ... are added with a few images each. Classes 3, 7, 11, ... are unknown. The test split queries.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

import kspd_retrieval as kr
from benchmarks.figures import write_table
from kspd_retrieval._data import read_data
from kspd_retrieval._workflows.embed import embed

SHOTS, DRAWS = (1, 5), 3


@dataclass(frozen=True)
class OpenSet:
    """`arrays` are those of `kspd embed`, and `numbers` has each image's class."""

    model: Path
    arrays: dict[str, np.ndarray]
    numbers: np.ndarray
    is_train: np.ndarray

    @classmethod
    def of(cls, data: Path, recipe: str, keep: Path) -> Self:
        """The model and the embeddings are made once, and kept under `keep`."""
        dataset, folder = read_data(data), keep / f"{recipe}-{data.name}"
        if not (folder / "model").exists():
            old = set(sorted(dataset.classes)[::2])
            keep.mkdir(parents=True, exist_ok=True)
            train = [sample for sample in dataset.split("train") if sample.label in old]
            kr.train(recipe, {"train.epochs": 0}, data=write_table(folder.with_suffix(".csv"), train), out=folder)
        if not (folder / "vectors.npz").exists():
            embed(folder / "model", data, folder / "vectors.npz", None, None)
        with np.load(folder / "vectors.npz") as file:
            arrays = dict(file)
        is_train = np.isin(arrays["paths"], [str(sample.path) for sample in dataset.split("train")])
        return cls(folder / "model", arrays, np.unique(arrays["labels"], return_inverse=True)[1], is_train)

    @property
    def vectors(self) -> np.ndarray:
        return self.arrays["embeddings"]

    @property
    def old(self) -> np.ndarray:
        return np.flatnonzero(self.is_train & (self.numbers % 2 == 0))

    @property
    def queries(self) -> np.ndarray:
        return np.flatnonzero(~self.is_train)

    def added(self, shots: int, draw: int) -> np.ndarray:
        rng, classes = np.random.default_rng(draw), range(1, self.numbers.max() + 1, 4)
        members = [np.flatnonzero(self.is_train & (self.numbers == number)) for number in classes]
        return np.concatenate([rng.permutation(images)[:shots] for images in members])

    def write(self, rows: np.ndarray, file: Path) -> Path:
        np.savez(file, **{name: array[rows] if array.ndim else array for name, array in self.arrays.items()})
        return file
