"""An index in a folder, which is read while others write to it."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..._data import Sample
from ..._distributed import Processes
from ..._errors import KSPDError
from ..._files import unguarded_state
from ..._models import CATALOGUE, ModelSource, PooledNet
from ..calibrating import damping_of, on_own_images
from ..calibration import PRECISION
from ..catalogue import Settings
from ..filters import Filter
from ..items import Listing
from ..naming import Namer
from ..store import Selection, Store
from . import building
from .catalogue import FolderCatalogue
from .gallery import FolderGallery, rows_that_pass
from .own_model import stored_model
from .presets import choose
from .searcher import Searcher
from .transactions import transaction
from .writing import writing

T = TypeVar("T")


class FolderStore(Store[FolderCatalogue]):
    """SQLite holds the truth, and FAISS searches a snapshot of it. The folder has its own copy of the model."""

    def __init__(self, folder: Path, device: str | None, model: ModelSource | None = None) -> None:
        super().__init__(str(folder), device, model)
        self.folder = folder
        self._searcher: Searcher | None = None

    def read(self, work: Callable[[FolderCatalogue], T]) -> T:
        """Run `work` in one transaction, and again if a writer has got in its way."""
        while True:
            before = unguarded_state(self.folder / CATALOGUE)
            try:
                result = self._read_guarded(work)
            except Exception:  # On a read-only mount, what is read during a write can be anything.
                if unguarded_state(self.folder / CATALOGUE) == before:
                    raise
            else:
                if unguarded_state(self.folder / CATALOGUE) == before:
                    return result
            self._searcher = None
            self.forget()

    def _read_guarded(self, work: Callable[[FolderCatalogue], T]) -> T:
        """A writer may delete a file that an earlier transaction still names."""
        while True:
            with transaction(self.folder) as catalogue:
                try:
                    return work(catalogue)
                except (FileNotFoundError, KSPDError) as error:
                    with transaction(self.folder) as now:
                        old, new = catalogue.settings, now.settings
                    if (old.snapshot, old.model) != (new.snapshot, new.model):
                        continue
                    if isinstance(error, KSPDError):
                        raise
                    raise KSPDError(
                        f"The index lacks {error.filename or error}. Restore it, or run `kspd index rebuild`, "
                        "with --model if the model is what is missing."
                    ) from None

    def writing(self, bulk: bool = False, patience: float | None = None) -> AbstractContextManager[FolderCatalogue]:
        return writing(self.folder, patience)

    def build(
        self, listing: Listing, model: ModelSource | None, preset: str, image_size: int | None, processes: Processes
    ) -> None:
        building.build(self.folder, listing, model, preset, image_size, processes)

    def creating(
        self, like: Settings, trained: Collection[str], model_of: Callable[[], PooledNet]
    ) -> AbstractContextManager[FolderCatalogue]:
        return building.creating(self.folder, like, model_of)

    def rebuild(
        self, model: ModelSource | None, preset: str | None, image_size: int | None, processes: Processes
    ) -> None:
        building.rebuild(self.folder, model, preset, image_size, processes)
        if model is not None:
            self.given_model = None

    def gallery(self, catalogue: FolderCatalogue, only: Filter | None = None) -> FolderGallery:
        with self._lock:
            searcher = self._searcher = Searcher.of(catalogue, self._searcher, Processes.single(self.device).device)
        return FolderGallery(searcher, rows_that_pass(catalogue, only) if only else None)

    def whole(self, catalogue: FolderCatalogue) -> Selection:
        if catalogue.is_current:
            return super().whole(catalogue)
        # Until a writer upgrades the index, each reader works out what it lacks.
        gallery = self.gallery(catalogue)
        namer = Namer.of(catalogue, gallery, damping_of(catalogue))
        return Selection(gallery, namer, on_own_images(catalogue, gallery, namer, PRECISION))

    def search_facts(self, catalogue: FolderCatalogue) -> dict[str, Any]:
        snapshot = catalogue.settings.snapshot or {"preset": choose(catalogue.settings.preset, 0), "recall": 1.0}
        return {"preset": snapshot["preset"], "recall": snapshot["recall"]}

    def load_model(self, name: str) -> PooledNet:
        if self.given_model is not None:  # Only once, since a rebuild may bring another.
            self.checked_given_model(name)
            self.given_model = None
        return stored_model(self.folder, name)

    def check_model(self, name: str) -> None:
        self.runner(name)


def stored_images(catalogue: FolderCatalogue) -> tuple[list[Sample], dict[Path, np.ndarray]]:
    """The index's labelled images, and their vectors."""
    items = list(catalogue.items("label IS NOT NULL"))
    paths = list(map(catalogue.picture_of, items))
    vectors = catalogue.vectors_in_order(np.array([item.row for item in items], np.int64))
    samples = [Sample(path, item.label) for path, item in zip(paths, items, strict=True)]
    return samples, dict(zip(paths, vectors, strict=True))
