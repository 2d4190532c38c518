"""What every source of DATA is read into."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .._console import warn

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True, slots=True)
class Sample:
    """One image. `path` is absolute, and `split` is "train", "val", "test" or None."""

    path: Path
    label: str | None = None
    split: str | None = None
    id: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    """`classes` is in the official order where there is one, and sorted otherwise. Only a table has `columns`."""

    root: Path
    samples: Sequence[Sample]
    classes: Sequence[str]
    columns: Sequence[str] = ()

    def split(self, name: str | None) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == name]


def as_label(text: str) -> str | None:
    """macOS stores `é` as two characters where others store one. Both must name the same class."""
    storable = text.encode(errors="backslashreplace").decode()  # A folder's name need not be valid UTF-8.
    return unicodedata.normalize("NFC", storable.strip()) or None


def classes_of(samples: Iterable[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples if sample.label is not None})


def labelled(samples: Sequence[Sample]) -> list[Sample]:
    kept = [sample for sample in samples if sample.label is not None]
    if kept and len(kept) < len(samples):
        warn(f"Left out {len(samples) - len(kept):,} images that have no label.")
    return kept
