"""The interface of a store, which keeps records and their vectors, and searches them.

A store knows no model and no calibration. To it the one is a name, and the other a document.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from .._recognition import ClassSums
from .records import Filter, Record

T = TypeVar("T")
BATCH = 2000  # How many records to read or write at once.

Key = Literal["id", "label", "digest", "path", "under", "source"]
"""What records are found by. "under" takes a file for its boxes, or a folder for everything in it."""

Kind = Literal["index", "class", "former", "calibration", "views", "keypoints", "studio", "change", "undo", "model"]
"""The kinds of document. docs/formats.md says what each holds, and what it is named after."""


class DisturbedError(Exception):
    """A writer replaced what was being read. Reading again will work."""


@dataclass(frozen=True)
class Settings:
    """`model` names what embedded the images, `dim` is a vector's size, and `preset` is as the user gave it."""

    model: str
    dim: int
    preset: str


class State(NamedTuple):
    """`revision` changes whenever the index does, so caches can use it as their key."""

    settings: Settings
    revision: object


class Page(NamedTuple):
    """Some records. `next` is where the following page begins, or None if there is none."""

    records: list[Record]
    next: int | None


class Found(NamedTuple):
    """The images that a search found, best first. Each array is (queries, k), and all but `scores` hold objects.

    Where a query has fewer than k, the score is -inf and the rest is None.
    """

    scores: np.ndarray
    ids: np.ndarray
    paths: np.ndarray
    labels: np.ndarray
    metas: np.ndarray

    @classmethod
    def nothing(cls, queries: int, k: int) -> Self:
        return cls(np.full((queries, k), -np.inf, np.float32), *np.full((4, queries, k), None, object))

    def at(self, index: Any) -> "Found":
        """Index every array alike."""
        return Found(*(array[index] for array in self))

    def put(self, index: Any, found: Iterable[object]) -> None:
        for array, values in zip(self, found, strict=True):
            array[index] = values

    def without(self, dropped: np.ndarray) -> "Found":
        """Drop the images where the mask is true, and sort the rest."""
        kept = Found(*(array.copy() for array in self))
        kept.put(dropped, (-np.inf, None, None, None, None))
        order = np.argsort(-kept.scores, axis=1, kind="stable")
        return Found(*(np.take_along_axis(array, order, 1) for array in kept))


class Hits(NamedTuple):
    """A search's outcome. See `Store.search`. If it `is_exact`, a deeper search would begin with the same images."""

    nearest: Found
    best_of_labels: Found
    is_exact: bool


class Store(ABC):
    """A folder or a Milvus collection. Creating the object opens nothing, and any thread may use it.

    The methods from `state` on work only inside the calling thread's `reading` or `writing` block.

    Attributes:
        name: The folder or the address, for messages.
        folder: Where the index's model can be kept, if the store has such a place.
        format_version: The version of the stored format. An earlier one is migrated when it is first opened.
    """

    name: str
    folder: Path | None = None
    format_version: int

    def __init__(self) -> None:
        self._thread = threading.local()

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Begin to read. The block sees every finished change, and may end in a `DisturbedError`."""

    @abstractmethod
    def writing(self, patience: float | None = None) -> AbstractContextManager[None]:
        """Begin a change, which is stored when the block ends. `patience` is the seconds to wait for another writer."""

    def read(self, work: Callable[..., T], *arguments: object) -> T:
        """Call `work` inside `reading`, and again for as long as writers disturb it."""
        while True:
            with suppress(DisturbedError), self.reading():
                return work(*arguments)

    def write(self, work: Callable[..., T], *arguments: object) -> T:
        with self.writing():
            return work(*arguments)

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def require_preset(self, preset: str, count: int, dim: int) -> None:
        """Raise unless the store can search `count` vectors of the size `dim` with this preset."""

    @abstractmethod
    def drafting(self, request: str) -> AbstractContextManager[Self]:
        """Yield a store that no reader sees. It `exists` only if a draft for the same `request` was interrupted."""

    @abstractmethod
    def create(self, settings: Settings) -> None:
        """Make this draft an index. It keeps the images that it has, unless they do not suit the settings."""

    @abstractmethod
    def discard(self) -> None:
        """Delete this draft."""

    @abstractmethod
    def publish(self, draft: Self, replacing: State | None = None) -> None:
        """Give a draft this store's name. To replace an index, call it inside a `writing` block of that state.

        Raises:
            DisturbedError: If the index has left that state. Nothing is changed then.
        """

    @abstractmethod
    def optimize(self) -> None:
        """Make searching as quick as it can be. Readers and writers go on meanwhile."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def state(self) -> State:
        """The state in which the block began."""
        return self._thread.state

    @abstractmethod
    def needs_optimizing(self) -> bool: ...

    @abstractmethod
    def search_method(self) -> tuple[str, float | None]:
        """Return the preset in use, and its recall if that was measured."""

    @abstractmethod
    def count(self, generation: int | None = None) -> int:
        """Count the images, or with `generation` the records of that generation, removed ones included."""

    @abstractmethod
    def find(self, key: Key, values: Collection[str]) -> list[Record]:
        """Return the records that have any of these values, removed ones included, in the order of `page`."""

    @abstractmethod
    def page(self, after: int = -1, limit: int = BATCH, label: str | None = None, removed: bool = False) -> Page:
        """List the images, or those of one class, or the removed ones. The label "" stands for none.

        `after` is the `next` of the page before.
        """

    def pages(self, removed: bool = False) -> Iterator[list[Record]]:
        after: int | None = -1
        while after is not None:
            records, after = self.page(after, removed=removed)
            if records:
                yield records

    @abstractmethod
    def sample(self, count: int) -> list[Record]:
        """Return up to `count` images in a random order. The same contents give the same sample."""

    @abstractmethod
    def vectors(self, ids: Sequence[str]) -> np.ndarray:
        """Return the vectors of these records, (len(ids), dim)."""

    @abstractmethod
    def put(self, records: Sequence[Record], vectors: np.ndarray | None = None) -> None:
        """Store records, each in place of any that has its id. Without `vectors`, they keep the ones they have."""

    @abstractmethod
    def delete(self, ids: Collection[str]) -> None:
        """Forget these records altogether."""

    @abstractmethod
    def search(self, queries: np.ndarray, k: int, only: Filter, labels: int = 0) -> Hits:
        """Find each query's `k` nearest images, and the best image of each of its `labels` nearest labels.

        `queries` is (queries, dim), at unit length. An image without a label counts as a label of its own.
        """

    @abstractmethod
    def count_classes(self) -> int: ...

    @abstractmethod
    def class_sizes(self) -> dict[str, int]: ...

    @abstractmethod
    def class_sums(self, labels: Collection[str] | None = None) -> ClassSums:
        """Return the sums of these classes, or of all. Labels without images are left out."""

    @abstractmethod
    def columns(self, name: str | None = None) -> set[str]:
        """Return the names of the images' columns, or some of the values of the column `name`."""

    @abstractmethod
    def documents(self, kind: Kind, names: Collection[str] | None = None) -> dict[str, bytes]:
        """Return these documents, or all of this kind. Those that do not exist are left out."""

    @abstractmethod
    def put_documents(self, kind: Kind, contents: Mapping[str, bytes | None]) -> None:
        """Store documents, all at once. None deletes one."""

    @abstractmethod
    def picture(self, name: str) -> Path | bytes:
        """Return the file or the bytes of a `Record.picture`."""

    @abstractmethod
    def put_pictures(self, contents: Mapping[str, bytes | None]) -> None:
        """Keep image files under these names. None deletes one."""

    def image_of(self, record: Record) -> Path | bytes:
        """Return what a record's vector was computed from. The index's own copy comes first, as it cannot change."""
        if record.picture is not None:
            return self.picture(record.picture)
        return Path(str(record.path))

    def file_of(self, record: Record, scratch: Path) -> Path:
        """Like `image_of`, but a picture that is not a file is written to the folder `scratch`."""
        image = self.image_of(record)
        if isinstance(image, Path):
            return image
        (scratch / str(record.picture)).write_bytes(image)
        return scratch / str(record.picture)

    def renames(self) -> dict[str | None, str]:
        """Map each former label of a class to its present one."""
        return {former: present.decode() for former, present in self.documents("former").items()}

    def has_image(self, record: Record) -> bool:
        if record.picture is None:
            return record.has_file
        return not self.folder or Path(str(self.picture(record.picture))).exists()


def batches(values: Collection[T], size: int = BATCH) -> Iterator[list[T]]:
    listed = list(values)
    return (listed[start : start + size] for start in range(0, len(listed), size))
