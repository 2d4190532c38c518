"""The `Store` for an index in a folder, which can be read while another process changes it."""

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
from ..listing import Listing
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
    """An index in a folder: a catalogue in SQLite, a FAISS snapshot, and a copy of the model."""

    def __init__(self, folder: Path, device: str | None, model: ModelSource | None = None) -> None:
        super().__init__(str(folder), device, model)
        self.folder = folder
        self._searcher: Searcher | None = None

    def read(self, work: Callable[[FolderCatalogue], T]) -> T:
        """Call `work` in one transaction, and again if a writer has disturbed that transaction.

        On a read-only mount SQLite cannot lock the file, so a read during a write may return or
        raise anything. There, an outcome counts only if the file did not change meanwhile.
        """
        file = self.folder / CATALOGUE
        while True:
            state_before = unguarded_state(file)
            try:
                result = self._read_in_transaction(work)
            except Exception:
                if unguarded_state(file) == state_before:
                    raise
            else:
                if unguarded_state(file) == state_before:
                    return result
            self._searcher = None
            self.forget_selections()

    def _read_in_transaction(self, work: Callable[[FolderCatalogue], T]) -> T:
        """Call `work`, and again if it failed and the snapshot or the model has been replaced.

        A writer deletes the files that it replaces, even if an older transaction still needs them.
        """
        while True:
            with transaction(self.folder) as catalogue:
                try:
                    return work(catalogue)
                except (FileNotFoundError, KSPDError) as error:
                    old = catalogue.settings
                    with transaction(self.folder) as latest:
                        new = latest.settings
                    if old.snapshot != new.snapshot or old.model != new.model:
                        continue
                    if isinstance(error, KSPDError):
                        raise
                    raise KSPDError(
                        f"The index lacks {error.filename or error}. Restore it, or run "
                        "`kspd index rebuild`, with --model if the model is what is missing."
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
            device = Processes.single(self.device).device
            searcher = Searcher.of(catalogue, self._searcher, device)
            self._searcher = searcher
        if only is None:
            return FolderGallery(searcher)
        return FolderGallery(searcher, rows_that_pass(catalogue, only))

    def unfiltered_selection(self, catalogue: FolderCatalogue) -> Selection:
        if catalogue.has_latest_format:
            return super().unfiltered_selection(catalogue)
        # Format version 1 stores no damping and no calibration, so each reader fits its own.
        gallery = self.gallery(catalogue)
        namer = Namer.of(catalogue, gallery, damping_of(catalogue))
        return Selection(gallery, namer, on_own_images(catalogue, gallery, namer, PRECISION))

    def search_facts(self, catalogue: FolderCatalogue) -> dict[str, Any]:
        snapshot = catalogue.settings.snapshot
        if not snapshot:  # Without a snapshot, every vector is searched exactly.
            return {"preset": choose(catalogue.settings.preset, 0), "recall": 1.0}
        return {"preset": snapshot["preset"], "recall": snapshot["recall"]}

    def load_model(self, name: str) -> PooledNet:
        # The user's model is checked only once, since a later rebuild may bring another model.
        if self.given_model is not None:
            self.checked_given_model(name)
            self.given_model = None
        return stored_model(self.folder, name)

    def check_model(self, name: str) -> None:
        self.runner(name)


def stored_images(catalogue: FolderCatalogue) -> tuple[list[Sample], dict[Path, np.ndarray]]:
    """Return the index's labelled images, and their vectors by path."""
    items = list(catalogue.items("label IS NOT NULL"))
    paths = list(map(catalogue.picture_of, items))
    vectors = catalogue.vectors_in_order(np.array([item.row for item in items], np.int64))
    samples = [Sample(path, item.label) for path, item in zip(paths, items, strict=True)]
    return samples, dict(zip(paths, vectors, strict=True))
