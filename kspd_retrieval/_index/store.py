"""The base class of the stores, with the caches that they keep in memory between queries."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError
from .._models import ModelSource, PooledNet, fingerprint, model_of_embeddings
from .calibration import PRECISION, Calibration
from .catalogue import AnyCatalogue, Settings
from .filters import Filter
from .gallery import Gallery
from .listing import Listing
from .naming import Namer

T = TypeVar("T")
_MAX_CACHED_FILTERS = 16


def model_name(model: PooledNet) -> str:
    """Return the name under which an index's settings record this model."""
    return f"model-{fingerprint(model)}"


@dataclass(frozen=True)
class Selection:
    """All that is needed to answer queries under one filter, or under none.

    Attributes:
        gallery: The images that pass the filter.
        namer: Scores the classes of those images.
        calibration: Turns the scores into probabilities.
    """

    gallery: Gallery
    namer: Namer
    calibration: Calibration


@dataclass
class _SelectionCache:
    """The selections of one revision of the index. `filtered` has the least recently used first."""

    revision: object
    unfiltered: Selection
    filtered: dict[Filter, Selection] = field(default_factory=dict)


class Store(ABC, Generic[AnyCatalogue]):
    """A store is the place that keeps an index: a folder or a Milvus collection.

    It provides a `Catalogue` for each read or change, and a `Gallery` for searching. Creating a
    `Store` opens no file and no connection. Any thread may use it.

    Args:
        name: The folder or the address, for messages.
        device: Where the model runs.
        model: The model that the user gave, if any. It is checked against the index's fingerprint.
    """

    def __init__(self, name: str, device: str | None, model: ModelSource | None) -> None:
        self.name = name
        self.device = device
        self.given_model = model
        self._lock = threading.RLock()
        self._selections: _SelectionCache | None = None
        self._model_lock = threading.Lock()
        self._runner: Runner | None = None
        self._runner_model_name: str | None = None

    @abstractmethod
    def read(self, work: Callable[[AnyCatalogue], T]) -> T:
        """Call `work` with the current catalogue, and return its result.

        `work` may be called again if a writer changes the index while it runs.
        """

    @abstractmethod
    def writing(self, bulk: bool = False, patience: float | None = None) -> AbstractContextManager[AnyCatalogue]:
        """Open the catalogue for a change, which is stored by the time that the `with` block ends.

        Args:
            bulk: Whether the change is a long one. The store may then also take the time to repair
                all that killed writers left unfinished.
            patience: The seconds to wait for another writer, in a store that allows only one.
        """

    @abstractmethod
    def build(
        self, listing: Listing, model: ModelSource | None, preset: str, image_size: int | None, processes: Processes
    ) -> None:
        """Create the index, or continue an interrupted build of it. See `Index.build`."""

    @abstractmethod
    def creating(
        self, like: Settings, trained: Collection[str], model_of: Callable[[], PooledNet]
    ) -> AbstractContextManager[AnyCatalogue]:
        """Create an empty index to copy into. Readers can open it once the `with` block has ended.

        Args:
            like: The settings from which it takes the model's name, the vector size and the preset.
            trained: The classes that the model was trained on.
            model_of: Returns the model. Only a store that keeps its own model calls it.
        """

    @abstractmethod
    def rebuild(
        self, model: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
    ) -> None:
        """Move the index to another preset or another model. See `Index.rebuild`."""

    @abstractmethod
    def gallery(self, catalogue: AnyCatalogue, only: Filter | None = None) -> Gallery:
        """Return the gallery of the images that pass the filter `only`, or of all images."""

    @abstractmethod
    def search_facts(self, catalogue: AnyCatalogue) -> dict[str, Any]:
        """Return the `preset` in use and its `recall`, which is None if it is not measured."""

    @abstractmethod
    def load_model(self, name: str) -> PooledNet:
        """Return the index's model. `name` is `Settings.model`."""

    @abstractmethod
    def check_model(self, name: str) -> None:
        """Raise if the model is damaged or is the wrong one. A store with no model passes."""

    def close(self) -> None:
        """Close the store's connection, if it has one."""

    def checked_given_model(self, name: str) -> PooledNet:
        """Load the model that the user gave. Raises unless its `model_name` is `name`."""
        model = model_of_embeddings(self.given_model, name.removeprefix("model-"))
        given_name = model_name(model)
        if given_name != name:
            given = given_name.removeprefix("model-")
            expected = name.removeprefix("model-")
            raise KSPDError(
                f"That is not the model of {self.name}: its fingerprint is {given}, "
                f"and the index's is {expected}. "
                "Give the run, the saved model or the index that the images were embedded with."
            )
        return model

    def runner(self, name: str) -> Runner:
        """Return a runner for the model `name`, which is loaded once and then kept."""
        with self._model_lock:
            if self._runner is None or self._runner_model_name != name:
                self._runner = Runner.of(self.load_model(name), Processes.single(self.device))
                self._runner_model_name = name
            return self._runner

    def forget_selections(self) -> None:
        self._selections = None

    def unfiltered_selection(self, catalogue: AnyCatalogue) -> Selection:
        """Create the selection of all images. `selection` calls this, and caches the result."""
        gallery = self.gallery(catalogue)
        if stored := catalogue.settings.calibration:
            calibration = Calibration(**stored)
        else:
            calibration = Calibration.unfitted(PRECISION)
        return Selection(gallery, Namer.of(catalogue, gallery, catalogue.damping()), calibration)

    def selection(self, catalogue: AnyCatalogue, only: Filter | None = None) -> Selection:
        """Return the selection for the filter `only`. It is cached until the index changes."""
        with self._lock:
            cache = self._selections
            if cache is None or cache.revision != catalogue.revision:
                cache = _SelectionCache(catalogue.revision, self.unfiltered_selection(catalogue))
                self._selections = cache
            if only is None:
                return cache.unfiltered
            selection = cache.filtered.pop(only, None)

        if selection is None:  # It is created outside the lock, since that may read every row.
            gallery = self.gallery(catalogue, only)
            namer = Namer.of(catalogue, gallery, cache.unfiltered.namer.damping)
            selection = Selection(gallery, namer, cache.unfiltered.calibration)

        with self._lock:
            cache.filtered[only] = selection
            if len(cache.filtered) > _MAX_CACHED_FILTERS:
                least_recently_used = next(iter(cache.filtered))
                del cache.filtered[least_recently_used]
        return selection
