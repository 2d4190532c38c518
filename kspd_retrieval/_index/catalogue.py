"""What every store offers: a catalogue of images with their vectors, and a gallery in which to search them."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from .._data import ImageSource
from .._files import file_of
from .class_sums import ClassSums
from .results import Match

LOOK_AHEAD = 500  # How many images to name in one `Catalogue.look_ahead`.

Key = Literal["id", "path", "label", "digest", "source"]
"""The fields by which an item can be found."""

Entry = Sequence[Any]
"""An item's id, path, label and columns."""


@dataclass(kw_only=True)
class Settings:
    """What an index knows of itself.

    Attributes:
        model: "model-" and the model's fingerprint.
        preset: As the user gave it.
        calibration: The fields of its `Calibration`.
        uncalibrated: Images added, removed or given another label since the calibration.
    """

    model: str
    dim: int
    preset: str
    format_version: int
    count: int = 0
    calibration: dict[str, Any] | None = None
    uncalibrated: int = 0


class Item(NamedTuple):
    """One stored image. `stamp` and `digest` tell whether its file has changed, and `source` is the DATA it came from.

    `row` is the store's own number for it, which is never negative.
    """

    row: int
    id: str
    path: bytes
    label: str | None
    meta: str | None
    stamp: str | None
    digest: str | None
    source: bytes

    @property
    def file(self) -> Path:
        return Path(os.fsdecode(self.path))

    @property
    def columns(self) -> dict[str, str]:
        return json.loads(self.meta or "{}")


class Ranking(NamedTuple):
    """One query's matches, best first, and their rows."""

    rows: list[int]
    matches: list[Match]

    def at(self, positions: Sequence[int] | np.ndarray) -> "Ranking":
        return Ranking([self.rows[i] for i in positions], [self.matches[i] for i in positions])


class Catalogue(ABC):
    """An index's contents, for the time of one reading or one change."""

    settings: Settings

    @property
    @abstractmethod
    def revision(self) -> object:
        """Differs between two catalogues of one index that have different contents."""

    @abstractmethod
    def find(self, key: Key, value: str | bytes | None) -> Iterator[Item]:
        """The items that have this value."""

    def look_ahead(self, key: Key, values: Iterable[str | bytes | None]) -> None:  # noqa: B027
        """Say what `find` will be asked next, so that a distant store can fetch it all at once."""

    @abstractmethod
    def under(self, folder: Path) -> Iterator[Item]:
        """The items whose files are anywhere in this folder."""

    @abstractmethod
    def boxes_in(self, file: Path) -> Iterator[Item]:
        """The items that are parts of this photograph."""

    @abstractmethod
    def listed(self, label: str | None, after: int, limit: int) -> list[Item]:
        """The first items after the row `after`, in the order of their rows. With `label`, only that class's."""

    def one_of_each(self, labels: Collection[str]) -> dict[str, str]:
        """For each of the labels that has images, the id of one."""
        return {label: item.id for label in labels for item in self.listed(label, -1, 1)}

    def all_items(self) -> Iterator[Item]:
        after = -1
        while items := self.listed(None, after, LOOK_AHEAD):
            yield from items
            after = items[-1].row

    @abstractmethod
    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        """Of those of the rows that exist."""

    @abstractmethod
    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of the rows that exist, ascending and each once, and their vectors."""

    def vectors_in_order(self, rows: np.ndarray) -> np.ndarray:
        """One for each of the rows, which must exist."""
        ascending, vectors = self.vectors(rows)
        return vectors[np.searchsorted(ascending, rows)]

    @abstractmethod
    def sample(self, count: int, with_classmates: bool = False) -> np.ndarray:
        """Up to `count` rows, the same each time. `with_classmates` takes only those whose class has another."""

    @abstractmethod
    def class_sizes(self) -> dict[str, int]:
        """How many images each label has."""

    @abstractmethod
    def count_classes(self) -> int: ...

    @abstractmethod
    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        """Of all labels, or of those of `labels` that some image has."""

    @abstractmethod
    def trained_classes(self) -> Collection[str]:
        """Those that the model was trained on."""

    @abstractmethod
    def columns(self) -> list[str]:
        """The names of the images' columns, besides `id` and `label`."""

    @abstractmethod
    def values_of(self, column: str) -> set[str]:
        """`column` is "label", "id" or one of `columns`. A very large store may give only some."""

    @abstractmethod
    def damping(self) -> np.ndarray:
        """See `naming.fit_damping`. It has no rows before the first calibration."""

    @abstractmethod
    def set_damping(self, directions: np.ndarray) -> None: ...

    @abstractmethod
    def insert(self, item: Item, vector: np.ndarray) -> None:
        """Under a new row, whatever `item.row` is."""

    @abstractmethod
    def insert_copy(self, item: Item, vector: np.ndarray, content: bytes) -> None:
        """`insert`, for an image that the store keeps itself. `item.path` is a bare name for its file."""

    @abstractmethod
    def update(self, old: Item, new: Item) -> None: ...

    @abstractmethod
    def delete(self, rows: Collection[int]) -> None: ...

    @abstractmethod
    def is_copy(self, item: Item) -> bool:
        """Whether it came through `insert_copy`."""

    @abstractmethod
    def picture_of(self, item: Item) -> Path | bytes:
        """Where its file is now, or the bytes that the store keeps."""

    def has_picture(self, item: Item) -> bool:
        return self.is_copy(item) or file_of(item.file).exists()

    def spellings(self, path: Path) -> list[str]:
        """The paths under which the store may know this file."""
        return [str(path), str(path.resolve())]

    def pictures_of(self, matches: Sequence[Match]) -> list[ImageSource]:
        """`picture_of` for each match. One that has been removed since keeps its path."""
        self.look_ahead("id", (match.id for match in matches))
        items = [next(self.find("id", match.id), None) for match in matches]
        return [self.picture_of(item) if item else match._picture for item, match in zip(items, matches, strict=True)]


AnyCatalogue = TypeVar("AnyCatalogue", bound=Catalogue)


class Gallery(ABC):
    """The images that a query may match: all of an index, or those that pass a filter. Any thread may use it.

    Its methods take a catalogue of the revision for which it was made.
    """

    @property
    @abstractmethod
    def is_empty(self) -> bool: ...

    @property
    @abstractmethod
    def is_exact(self) -> bool:
        """Whether a deeper search begins with the same matches."""

    @abstractmethod
    def holds(self, catalogue: Any, rows: np.ndarray) -> np.ndarray:
        """For each of the index's rows, whether it is in the gallery."""

    @abstractmethod
    def class_sums(self, catalogue: Any, most_classes: int) -> ClassSums | None:
        """Of the gallery's images. It may give None for more than `most_classes`, or for too many images to read."""

    @abstractmethod
    def search(
        self,
        catalogue: Any,
        queries: np.ndarray,
        k: int,
        one_per_label: bool = False,
        left_out: np.ndarray | None = None,
    ) -> list[Ranking]:
        """Each query's `k` best matches, or all that there are.

        Args:
            one_per_label: Keep only each label's best match.
            left_out: For each query a row that may not match, or -1.
        """


def first_of_each_label(matches: Sequence[Match]) -> list[int]:
    """Their positions. Every match with no label counts."""
    firsts: dict[object, int] = {}
    for position, match in enumerate(matches):
        firsts.setdefault(position if match.label is None else match.label, position)
    return list(firsts.values())
