"""What every source of DATA is read into."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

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
Role = Literal["query", "gallery", "both"]
ROLES_IN_SEARCH: dict[str, Role] = {"query": "query", "queries": "query", "gallery": "gallery"}


@dataclass(frozen=True, slots=True)
class Sample:
    """One image, or one box in it.

    Attributes:
        path: Absolute. See `with_box`.
        split: "train", "val", "test" or None.
        role: Where DATA says which images search and which are searched.
        scene: A query does not search the images of its own scene, such as one person on one camera.
    """

    path: Path
    label: str | None = None
    split: str | None = None
    id: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    role: Role | None = None
    scene: str | None = None


@dataclass(frozen=True)
class Dataset:
    """DATA, as it was read.

    Attributes:
        classes: In the official order where there is one, and sorted otherwise.
        columns: A table's. They include "label" if any gives the labels.
        kind: For a message, such as "a table".
        roles: For "path", "label" and so on, the columns that give it.
        notes: Doubts about this reading, for the user.
    """

    root: Path
    samples: Sequence[Sample]
    classes: Sequence[str]
    columns: Sequence[str] = ()
    kind: str = "a list"
    roles: Mapping[str, list[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    drop_copies: bool = False

    def split(self, name: str | None) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == name]


def as_label(text: str) -> str | None:
    """macOS stores `é` as two characters where others store one. Both must name the same class."""
    storable = text.encode(errors="backslashreplace").decode()  # A folder's name need not be valid UTF-8.
    return unicodedata.normalize("NFC", storable.strip()) or None


def part_in(name: str) -> str | None:
    """The split or the role in a name such as `labels_train` or `testImages`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return next((word for word in map(str.lower, words) if word in SPLITS or word in ROLES_IN_SEARCH), None)


def classes_of(samples: Iterable[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples if sample.label is not None})


def labelled(samples: Sequence[Sample]) -> list[Sample]:
    kept = [sample for sample in samples if sample.label is not None]
    if kept and len(kept) < len(samples):
        warn(f"Left out {len(samples) - len(kept):,} images that have no label.")
    return kept
