"""The interface through which a store's images and vectors are found and changed."""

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

LOOK_AHEAD = 500  # How many images to ask a catalogue for at once, as in `Catalogue.look_ahead`.

Key = Literal["id", "path", "label", "digest", "source"]
"""The fields by which an item can be found."""

Entry = tuple[str, str, str | None, dict[str, str]]
"""An item's id, path, label and columns. It is a plain tuple, as a search creates one per match."""


@dataclass(kw_only=True)
class Settings:
    """The facts that an index stores about itself.

    Attributes:
        model: "model-" followed by the model's fingerprint.
        dim: The number of values in a vector.
        preset: The preset as the user gave it, so it may be "auto".
        count: The number of images.
        calibration: The fields of the index's `Calibration`, if it has one.
        uncalibrated: How many images were added, removed or relabelled since the calibration.
    """

    model: str
    dim: int
    preset: str
    format_version: int
    count: int = 0
    calibration: dict[str, Any] | None = None
    uncalibrated: int = 0


class Item(NamedTuple):
    """The record of one image in an index, without its vector.

    Attributes:
        row: The store's own number for the image. It is never negative, so -1 can mean "no image".
        id: The name by which users refer to the image.
        path: The file's path, from `os.fsencode`. For a box in a photograph, it ends with the box.
        meta: The image's other columns as JSON, or None if it has none.
        stamp: The file's size and modification time, which show cheaply that it has not changed.
        digest: A hash of the file's bytes, which recognises the file after a copy or a move.
        source: The DATA that the image was last added from. See `Listing.source`.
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


class Catalogue(ABC):
    """A catalogue is an index's contents: its settings, its items and their vectors.

    One object serves one read or one change. Get it from `Store.read` or `Store.writing`.
    Most items refer to a file of the user's. A "copy" is an image that the store keeps itself.
    """

    settings: Settings

    @property
    @abstractmethod
    def revision(self) -> object:
        """A value that changes whenever the index's contents do. Caches use it as their key."""

    @abstractmethod
    def find(self, key: Key, value: str | bytes | None) -> Iterator[Item]:
        """Return the items whose field `key` equals `value`. The value None finds nothing."""

    def look_ahead(self, key: Key, values: Iterable[str | bytes | None]) -> None:  # noqa: B027
        """Announce the next calls of `find`, so that a remote store can fetch them in one call."""

    @abstractmethod
    def under(self, folder: Path) -> Iterator[Item]:
        """Return the items whose files are in this folder, at any depth."""

    @abstractmethod
    def boxes_in(self, file: Path) -> Iterator[Item]:
        """Return the items that are boxes in this photograph."""

    @abstractmethod
    def listed(self, label: str | None, after: int, limit: int) -> list[Item]:
        """Return a page of items: the first `limit` after the row `after`, in the order of rows.

        If `label` is given, only the items of that class are listed.
        """

    def one_of_each(self, labels: Collection[str]) -> dict[str, str]:
        """Return the id of one image for each label. Labels without images are left out."""
        ids = {}
        for label in labels:
            if items := self.listed(label, after=-1, limit=1):
                ids[label] = items[0].id
        return ids

    def all_items(self) -> Iterator[Item]:
        after = -1
        while items := self.listed(None, after, LOOK_AHEAD):
            yield from items
            after = items[-1].row

    @abstractmethod
    def entries(self, rows: np.ndarray) -> dict[int, Entry]:
        """Return the entry of each row. Rows that do not exist are left out."""

    @abstractmethod
    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct rows that exist, (n,) and sorted, and their vectors, (n, dim)."""

    def vectors_in_order(self, rows: np.ndarray) -> np.ndarray:
        """Return the vectors, (len(rows), dim), in the order of `rows`. Every row must exist."""
        sorted_rows, vectors = self.vectors(rows)
        return vectors[np.searchsorted(sorted_rows, rows)]

    @abstractmethod
    def sample(self, count: int, with_classmates: bool = False) -> np.ndarray:
        """Return a random sample of up to `count` rows. The same contents yield the same sample.

        With `with_classmates`, only images whose class has at least two images are drawn.
        """

    @abstractmethod
    def class_sizes(self) -> dict[str, int]:
        """Return the number of images of each label."""

    @abstractmethod
    def count_classes(self) -> int: ...

    @abstractmethod
    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        """Return the sums of these classes, or of all. Labels without images are left out."""

    @abstractmethod
    def trained_classes(self) -> Collection[str]:
        """Return the classes that the index's model was trained on."""

    @abstractmethod
    def columns(self) -> list[str]:
        """Return the names of the images' columns, apart from `id` and `label`."""

    @abstractmethod
    def values_of(self, column: str) -> set[str]:
        """Return the values of "label", "id" or one of `columns`. A store may return only some."""

    @abstractmethod
    def damping(self) -> np.ndarray:
        """Return the stored result of `naming.fit_damping`, (directions, dim).

        There are no directions before the first calibration.
        """

    @abstractmethod
    def set_damping(self, directions: np.ndarray) -> None: ...

    @abstractmethod
    def insert(self, item: Item, vector: np.ndarray) -> None:
        """Add an image. The store chooses its row, and ignores `item.row`."""

    @abstractmethod
    def insert_copy(self, item: Item, vector: np.ndarray, content: bytes) -> None:
        """Add an image and keep its file's `content`. `item.path` is a name without a folder."""

    @abstractmethod
    def update(self, old: Item, new: Item) -> None:
        """Replace the fields of the stored item `old` with those of `new`. Its vector stays."""

    @abstractmethod
    def delete(self, rows: Collection[int]) -> None: ...

    @abstractmethod
    def is_copy(self, item: Item) -> bool:
        """Return whether the item was added with `insert_copy`."""

    @abstractmethod
    def picture_of(self, item: Item) -> Path | bytes:
        """Return the current path of the item's file, or the bytes that the store keeps for it."""

    def has_picture(self, item: Item) -> bool:
        """Return whether the item is a copy, or its file still exists."""
        return self.is_copy(item) or file_of(item.file).exists()

    def spellings(self, path: Path) -> list[str]:
        """Return the paths under which the store may have recorded this file."""
        return [str(path), str(path.resolve())]

    def pictures_of(self, matches: Sequence[Match]) -> list[ImageSource]:
        """Return `picture_of` for each match, or the match's own path if it was removed since."""
        self.look_ahead("id", (match.id for match in matches))
        pictures: list[ImageSource] = []
        for match in matches:
            item = next(self.find("id", match.id), None)
            pictures.append(self.picture_of(item) if item else match._picture)
        return pictures


AnyCatalogue = TypeVar("AnyCatalogue", bound=Catalogue)
