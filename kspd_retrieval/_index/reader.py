"""Reading an index while others write to it, and what is kept in memory from one transaction to the next."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError
from .._files import unguarded_state
from .._models import CATALOGUE
from .calibrating import damping_of, on_own_images
from .calibration import PRECISION, Calibration
from .catalogue import Catalogue, transaction
from .class_sums import ClassSums
from .filters import Filter
from .naming import Namer
from .own_model import stored_model
from .searcher import Searcher

T = TypeVar("T")
_FILTERS_KEPT = 16


@dataclass(frozen=True)
class Selection:
    """The images that a query may match, and their classes. `rows` is None for all."""

    rows: np.ndarray | None
    namer: Namer
    calibration: Calibration

    @property
    def is_empty(self) -> bool:
        return self.rows is not None and not len(self.rows)


@dataclass
class _Revision:
    """`filtered` is in the order of last use."""

    key: object
    whole: Selection
    filtered: dict[Filter, Selection] = field(default_factory=dict)


class Reader:
    """Any thread may use it."""

    def __init__(self, folder: Path, device: str | None) -> None:
        self.folder, self.device = folder, device
        self._lock = threading.RLock()
        self._searcher: Searcher | None = None
        self._revision: _Revision | None = None
        self._loaded: tuple[str, Runner] | None = None

    def read(self, work: Callable[[Catalogue], T]) -> T:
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
            self._searcher = self._revision = None

    def _read_guarded(self, work: Callable[[Catalogue], T]) -> T:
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

    def searcher(self, catalogue: Catalogue) -> Searcher:
        with self._lock:
            self._searcher = Searcher.of(catalogue, self._searcher, gpus=self.device != "cpu")
            return self._searcher

    def runner(self, model: str) -> Runner:
        with self._lock:
            if self._loaded is None or self._loaded[0] != model:
                self._loaded = model, Runner.of(stored_model(self.folder, model), Processes.single(self.device))
            return self._loaded[1]

    def selection(self, catalogue: Catalogue, only: Filter | None = None) -> Selection:
        key = catalogue.revision, catalogue.settings.model, catalogue.settings.snapshot
        with self._lock:
            if self._revision is None or self._revision.key != key:
                self._revision = _Revision(key, self._whole(catalogue))
            whole, filtered = self._revision.whole, self._revision.filtered
            if only is None:
                return whole
            selection = filtered.pop(only, None)
        if selection is None:  # Outside the lock, since it may read every row.
            rows = only.rows(catalogue)
            sums = ClassSums.of(catalogue.labelled_vectors(rows), catalogue.settings.dim)
            selection = Selection(rows, Namer(whole.namer.damping, sums), whole.calibration)
        with self._lock:
            filtered[only] = selection
            if len(filtered) > _FILTERS_KEPT:
                del filtered[next(iter(filtered))]
        return selection

    def _whole(self, catalogue: Catalogue) -> Selection:
        if not catalogue.is_current:  # Until a writer upgrades it, each reader works out what it lacks.
            namer = Namer.of(catalogue, damping_of(catalogue))
            return Selection(None, namer, on_own_images(catalogue, self.searcher(catalogue), namer, PRECISION))
        stored = catalogue.settings.calibration
        calibration = Calibration(**stored) if stored else Calibration.unfitted(PRECISION)
        return Selection(None, Namer.of(catalogue, catalogue.damping()), calibration)
