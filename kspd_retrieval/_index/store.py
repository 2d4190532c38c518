"""A place that keeps an index, and what is held in memory from one reading of it to the next."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError
from .._models import ModelSource, PooledNet, fingerprint, own_model
from .calibration import PRECISION, Calibration
from .catalogue import AnyCatalogue, Gallery, Settings
from .filters import Filter
from .items import Listing
from .naming import Namer

T = TypeVar("T")
_FILTERS_KEPT = 16


def model_name(model: PooledNet) -> str:
    return f"model-{fingerprint(model)}"


@dataclass(frozen=True)
class Selection:
    """The images that a query may match, and how to name it after their classes."""

    gallery: Gallery
    namer: Namer
    calibration: Calibration


@dataclass
class _Revision:
    """`filtered` is in the order of last use."""

    key: object
    whole: Selection
    filtered: dict[Filter, Selection] = field(default_factory=dict)


class Store(ABC, Generic[AnyCatalogue]):
    """Any thread may use it. Making one opens nothing.

    Args:
        name: The folder or the address, for messages.
        model: The model that the user says is the index's, if any.
    """

    def __init__(self, name: str, device: str | None, model: ModelSource | None) -> None:
        self.name, self.device, self.given_model = name, device, model
        self._lock, self._model_lock = threading.RLock(), threading.Lock()
        self._revision: _Revision | None = None
        self._loaded: tuple[str, Runner] | None = None

    @abstractmethod
    def read(self, work: Callable[[AnyCatalogue], T]) -> T:
        """Run `work` on the index as it is now. It may be run again, if a writer gets in its way."""

    @abstractmethod
    def writing(self, bulk: bool = False, patience: float | None = None) -> AbstractContextManager[AnyCatalogue]:
        """A catalogue whose changes last once the block has ended.

        Args:
            bulk: Whether the change is a long one, which has time for repairs.
            patience: The seconds to wait for another writer, in a store that allows only one.
        """

    @abstractmethod
    def build(
        self, listing: Listing, model: ModelSource | None, preset: str, image_size: int | None, processes: Processes
    ) -> None:
        """Make the index, or go on with the same build."""

    @abstractmethod
    def creating(
        self, like: Settings, trained: Collection[str], model_of: Callable[[], PooledNet]
    ) -> AbstractContextManager[AnyCatalogue]:
        """The empty catalogue of a new index, which readers can open once the block has ended.

        Args:
            like: Has its model's name, its size of vector and its preset.
            trained: The classes that the model was trained on.
            model_of: Gives the model, for a store that keeps it.
        """

    @abstractmethod
    def rebuild(
        self, model: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
    ) -> None: ...

    @abstractmethod
    def gallery(self, catalogue: AnyCatalogue, only: Filter | None = None) -> Gallery: ...

    @abstractmethod
    def search_facts(self, catalogue: AnyCatalogue) -> dict[str, Any]:
        """The `preset` in use, and its `recall`."""

    @abstractmethod
    def load_model(self, name: str) -> PooledNet:
        """The model that the settings call `name`."""

    @abstractmethod
    def check_model(self, name: str) -> None:
        """Raise if the model is damaged or wrong, as far as there is one to check."""

    def close(self) -> None:
        """Let go of any connection."""

    def checked_given_model(self, name: str) -> PooledNet:
        model = own_model(self.given_model)
        if (found := model_name(model)) != name:
            ours, theirs = name.removeprefix("model-"), found.removeprefix("model-")
            raise KSPDError(
                f"That is not the model of {self.name}: its fingerprint is {theirs}, and the index's is {ours}. "
                "Give the run, the saved model or the index that the images were embedded with."
            )
        return model

    def runner(self, name: str) -> Runner:
        with self._model_lock:
            if self._loaded is None or self._loaded[0] != name:
                self._loaded = name, Runner.of(self.load_model(name), Processes.single(self.device))
            return self._loaded[1]

    def forget(self) -> None:
        self._revision = None

    def whole(self, catalogue: AnyCatalogue) -> Selection:
        """With no filter, and not from memory."""
        gallery, stored = self.gallery(catalogue), catalogue.settings.calibration
        calibration = Calibration(**stored) if stored else Calibration.unfitted(PRECISION)
        return Selection(gallery, Namer.of(catalogue, gallery, catalogue.damping()), calibration)

    def selection(self, catalogue: AnyCatalogue, only: Filter | None = None) -> Selection:
        with self._lock:
            revision = self._revision
            if revision is None or revision.key != catalogue.revision:
                revision = self._revision = _Revision(catalogue.revision, self.whole(catalogue))
            whole, filtered = revision.whole, revision.filtered
            if only is None:
                return whole
            selection = filtered.pop(only, None)
        if selection is None:  # Outside the lock, since it may read every row.
            gallery = self.gallery(catalogue, only)
            selection = Selection(gallery, Namer.of(catalogue, gallery, whole.namer.damping), whole.calibration)
        with self._lock:
            filtered[only] = selection
            if len(filtered) > _FILTERS_KEPT:
                del filtered[next(iter(filtered))]
        return selection
