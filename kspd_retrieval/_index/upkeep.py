"""What an index does for itself after it has changed enough: it optimises its search, and calibrates again.

Neither holds the write lock while it computes. After a change to one image of a large index, both are left to another
process, since a thread would take turns with the queries for Python's lock. So is fitting an outgrown head again.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from .._console import warn, warn_once
from .._distributed import Processes
from .._errors import KSPDError
from .._recognition import Calibration
from .given_queries import GivenQueries
from .head import advice_on, due_refit
from .naming import Calibrated, keep_calibration, stored_calibration
from .own_queries import on_own_images
from .store import State, Store

QUICK_UP_TO = 2048  # The upkeep of an index of this many images is over sooner than a process could start.
_SECONDS_AFTER_A_FAILURE = 60
_IN_A_PROCESS = f"from {__name__} import main; main()"


def _due(store: Store) -> tuple[bool, bool, int]:
    return store.needs_optimizing(), Calibrated.read(store).is_outdated(store), store.count()


def fit_calibration(store: Store, precision: float, earlier: Calibration | None = None) -> Calibration:
    """Calibrate on the images that the index was given for that, or else on its own."""
    given = GivenQueries.read(store)
    return (given and given.calibrate(store, precision, earlier)) or on_own_images(store, precision, earlier)


def recalibrate(store: Store, cause: str = "has changed many of its images", like: Calibrated | None = None) -> None:
    """Calibrate again. `like` is the calibration to succeed, if that is of another model and not the store's own."""

    def fit() -> tuple[State, Calibrated, Calibration | None, Calibration]:
        previous, earlier = Calibrated.read(store), None if like else stored_calibration(store)
        return store.state, previous, earlier, fit_calibration(store, (like or previous).precision, earlier)

    state, previous, earlier, calibration = store.read(fit)
    with store.writing():
        if store.state.settings != state.settings or Calibrated.read(store) != previous:
            return  # Someone has stored a newer one meanwhile.
        previous = like or previous
        keep_calibration(store, calibration, previous.generation + 1)
        has_labels = store.count_classes() > 0
    if previous.is_held_out and calibration.source != "held-out images":
        warn(
            f"The index {cause}, and too few of its calibration images can still be used. It has calibrated "
            "itself on its own images. Run `kspd index calibrate` with new calibration images."
        )
    if has_labels and calibration.shortfall and not (earlier and earlier.shortfall):
        warn(calibration.shortfall)


def catch_up(store: Store) -> bool:
    """Do whatever is due, and return whether that worked. The change that made it due is stored either way."""
    try:
        needs_optimizing, needs_calibrating, _ = store.read(_due, store)
        if needs_optimizing:
            store.optimize()
        if needs_calibrating:
            recalibrate(store)
    except KSPDError as error:
        cause = str(error).replace(" Nothing was changed.", "")
        warn(f"The change is stored, but the index could not tidy up after it, and will try again later. {cause}")
        return False
    return True


class Upkeep:
    """Starts the upkeep of one store, at most one process at a time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0

    def after_small_change(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            status = self._process.poll() if self._process else 0
            if status is None or (status and time.monotonic() < self._started + _SECONDS_AFTER_A_FAILURE):
                return
            needs_optimizing, needs_calibrating, count = self._store.read(_due, self._store)
            if count <= QUICK_UP_TO and (needs_optimizing or needs_calibrating):
                catch_up(self._store)
                needs_optimizing = needs_calibrating = False
            needs_refitting = self._store.read(due_refit, self._store) is not None
            if not needs_refitting and (advice := self._store.read(advice_on, self._store)):
                warn_once(advice)
            if needs_optimizing or needs_calibrating or needs_refitting:
                command = [sys.executable, "-P", "-c", _IN_A_PROCESS, self._store.name]
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, env=environment
                )
                self._started = time.monotonic()
                _lower_priority(self._process.pid)
        except (KSPDError, OSError) as error:
            warn(f"The change is stored, but the index could not tidy up after it, and will try again later. {error}")
        finally:
            self._lock.release()

    def wait(self) -> None:
        if self._process:
            self._process.wait()


def _lower_priority(pid: int) -> None:
    import psutil

    with suppress(psutil.Error):
        psutil.Process(pid).nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", 10))


def main() -> None:
    from .building import refit_if_outgrown
    from .index import open_store

    with suppress(KeyboardInterrupt):
        store = open_store(sys.argv[1], "cpu")
        outcomes = refit_if_outgrown(store, Processes.single("cpu")), catch_up(store)
        sys.exit(0 if all(outcomes) else 1)
