"""Defines `Sample` and `Dataset`, into which every kind of DATA is read."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from .._console import CONTROL, warn
from .._errors import RequestError

# Each accepted spelling of a split, with its standard name.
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
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f]")
# The soft hyphen, the zero-width space, the word joiner and the byte-order mark. Not the joiners, which some
# scripts spell with.
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")


@dataclass(frozen=True, slots=True)
class Sample:
    """One image, or one box in it.

    Attributes:
        path: The absolute path of the file. It may end in a box: see `with_box`.
        split: "train", "val", "test" or None.
        id: The id that the image gets in an index, if a table sets one.
        meta: The other columns of its row in a table.
        role: Whether it is a query, a gallery image or both, if DATA says so.
        scene: A name shared by images that are too alike to test each other, such as the shots of one
            burst. They are held out together, and a query does not search its own scene.
    """

    path: Path
    label: str | None = None
    split: str | None = None
    id: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    role: Role | None = None
    scene: str | None = None


@dataclass(frozen=True)
class ClassTable:
    """Each class's columns, by its label, and for each `former` label the present one."""

    columns: Mapping[str, Mapping[str, str]]
    former: Mapping[str, str] = field(default_factory=dict)

    def former_labels(self) -> dict[str, list[str]]:
        by_class: dict[str, list[str]] = {}
        for former, label in sorted(self.former.items()):
            by_class.setdefault(label, []).append(former)
        return by_class


@dataclass(frozen=True)
class Dataset:
    """The list of images that was read from DATA.

    Attributes:
        classes: The labels, in a benchmark's official order if it has one, and sorted otherwise.
        columns: A table's column names. They include "label" if any column supplies the labels.
        kind: What DATA was read as, in words for a message, such as "a table".
        roles: For "path", "label" and so on, the table's columns that supply it.
        notes: Warnings for the user about how DATA was read.
        drop_copies: Whether to leave out val and test images that are copies of training images.
        class_table: The classes' records, if DATA is an index or an export.
        owned: If DATA is an index, the images of which it has the only copy.
    """

    root: Path
    samples: Sequence[Sample]
    classes: Sequence[str]
    columns: Sequence[str] = ()
    kind: str = "a list"
    roles: Mapping[str, list[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    drop_copies: bool = True
    class_table: ClassTable | None = None
    owned: Collection[Path] = ()

    def split(self, name: str | None) -> list[Sample]:
        return [sample for sample in self.samples if sample.split == name]


def as_text(text: str) -> str:
    """Return an id, or a column's name or value, in normal form.

    macOS stores `é` as two characters where other systems store one. Both must be the same text.
    """
    # A folder's name need not be valid UTF-8.
    storable = text.encode(errors="backslashreplace").decode()
    return unicodedata.normalize("NFC", storable.strip())


def require_printable(what: str, text: str) -> None:
    """Refuse control characters, other than tabs and line breaks. `what` names the text in the message."""
    if control := CONTROL.search(text):
        raise RequestError(f"{what} {text[:80]!r} contains the control character {control.group()!r}. Remove it.")


def as_label(text: str) -> str | None:
    """Return the text as a label in normal form, or None if it is blank.

    Labels that look the same name one class, whichever kind of space they were typed with.
    """
    label = as_text(text if text.isascii() else _ODD_SPACE.sub(" ", _INVISIBLE.sub("", text)))
    require_printable("The label", label)
    return label or None


def as_scene(cell: str) -> str | None:
    return None if cell.lower() in ("", "nan", "na") else cell  # pandas and R write these for an empty cell.


def _parts_in(name: str) -> list[str]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name.replace("trainval", "train"))
    return [word for word in map(str.lower, words) if word in SPLITS or word in ROLES_IN_SEARCH]


def part_in(name: str, among: Sequence[str] = ()) -> str | None:
    """Return the word for a split or a role in a name such as `labels_train` or `testImages`.

    A word that all the names `among` have is the last choice, as in `test_kits_train` and `test_kits_val`.
    """
    return min(_parts_in(name), key=lambda word: all(word in _parts_in(other) for other in among), default=None)


def classes_of(samples: Iterable[Sample]) -> list[str]:
    return sorted({sample.label for sample in samples if sample.label is not None})


def labelled(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples that have a label, and warn if only some do."""
    kept = [sample for sample in samples if sample.label is not None]
    if kept and len(kept) < len(samples):
        warn(f"Left out {len(samples) - len(kept):,} images that have no label.")
    return kept
