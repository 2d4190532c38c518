"""What an index does for itself after it has changed enough: it optimises its search, and calibrates again.

Neither holds the write lock while it computes. After a change to one image of a large index, both are left to another
process, since a thread would take turns with the queries for Python's lock. So are fitting an outgrown head again,
and a calibration that draws views or compares keypoints.
"""

import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from .._console import warn, warn_once
from .._distributed import Processes
from .._embedding import Runner
from .._errors import KSPDError
from .._recognition import Calibration
from .calibrating import fit_calibration
from .given_queries import GivenQueries
from .head import advice_on, due_refit
from .history import expire
from .model import IndexModel
from .naming import Calibrated, keep_calibration, stored_calibration
from .store import State, Store
from .verifying import Verifier, note_studio_pictures
from .views import keep_synthetic_queries, keep_views, lacking_views, queries_are_due

QUICK_UP_TO = 2048  # The upkeep of an index of this many images is over sooner than a process could start.
_SECONDS_AFTER_A_FAILURE = 60
_IN_A_PROCESS = f"from {__name__} import main; main()"


def _due(store: Store) -> tuple[bool, bool]:
    return store.needs_optimizing(), Calibrated.read(store).is_outdated(store)


def draw_due_queries(store: Store, model: IndexModel | None) -> None:
    def due() -> tuple[Runner, str] | None:
        name = store.state.settings.model
        return (model.runner(name), name) if model and model.is_available and queries_are_due(store) else None

    if loaded := store.read(due):
        keep_synthetic_queries(store, *loaded)


def suit_keypoints(store: Store, verifier: Verifier, verified_before: bool) -> None:
    """Store every image's keypoints if the stored calibration uses them, and otherwise give their space back."""
    verifies = store.read(Calibrated.read, store).verifies
    if verifies or verified_before:
        images = store.read(lambda: {each.id: each for page in store.pages() for each in page})
        if verifies:
            verifier.keep(list(images))
        else:  # Those of a missing file could not be found again.
            digests = [each.digest for each in images.values() if each.digest and store.has_image(each)]
            store.write(store.put_documents, "keypoints", dict.fromkeys(digests))


def recalibrate(store: Store, cause: str = "has changed many of its images", like: Calibrated | None = None) -> None:
    """Calibrate again. `like` is the calibration to succeed, if that is of another model and not the store's own."""
    verifier = Verifier(store)

    def fit() -> tuple[State, Calibrated, Calibration | None, Calibration]:
        previous, earlier = Calibrated.read(store), None if like else stored_calibration(store)
        fitted = fit_calibration(store, (like or previous).precision, GivenQueries.read(store), earlier, verifier)
        return store.state, previous, earlier, fitted

    state, previous, earlier, calibration = store.read(fit)
    with store.writing():
        if store.state.settings != state.settings or Calibrated.read(store) != previous:
            return  # Someone has stored a newer one meanwhile.
        previous = like or previous
        keep_calibration(store, calibration, previous.generation + 1)
        has_labels = store.count_classes() > 0
    suit_keypoints(store, verifier, previous.verifies)
    if previous.is_held_out and calibration.source != "held-out images":
        warn(
            f"The index {cause}, and too few of its calibration images can still be used. It has calibrated "
            "itself on its own images. Run `kspd index calibrate` with new calibration images."
        )
    if has_labels and calibration.shortfall and not (earlier and earlier.shortfall):
        warn(calibration.shortfall)


def catch_up(store: Store, model: IndexModel | None = None) -> bool:
    """Do whatever is due, and return whether that worked. The change that made it due is stored either way.

    Without `model`, no synthetic queries are drawn.
    """
    try:
        needs_optimizing, needs_calibrating = store.read(_due, store)
        if needs_optimizing:
            store.optimize()
        if needs_calibrating:
            draw_due_queries(store, model)
            recalibrate(store)
    except KSPDError as error:
        cause = str(error).replace(" Nothing was changed.", "")
        warn(f"The change is stored, but the index could not tidy up after it, and will try again later. {cause}")
        return False
    return True


def describe_further(store: Store, model: IndexModel, ids: Sequence[str]) -> None:
    """Give new or newly labelled images their synthetic views and their keypoints, if they need any."""

    def needs() -> tuple[Runner | None, str, bool]:
        name, needs_views = store.state.settings.model, model.is_available and lacking_views(store, ids)
        return model.runner(name) if needs_views else None, name, Calibrated.read(store).verifies

    try:
        runner, name, verifies = store.read(needs)
        note_studio_pictures(store, ids)
        if runner:
            keep_views(store, runner, name, ids)
        if verifies:
            Verifier(store).keep(ids)
    except KSPDError as error:
        warn(f"The images are stored, but without their synthetic views or keypoints. {error}")


def _is_quick(store: Store) -> bool:
    return store.count() <= QUICK_UP_TO and not Calibrated.read(store).verifies and not queries_are_due(store)


class Upkeep:
    """Starts the upkeep of one store, at most one process at a time."""

    def __init__(self, store: Store, model: IndexModel) -> None:
        self._store, self._model = store, model
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._started = 0.0
        self._next_expiry = -math.inf

    def expire(self) -> None:
        """Give back the space of the changes that are too old to undo. It looks at most once an hour."""
        if time.monotonic() >= self._next_expiry:
            self._next_expiry = time.monotonic() + 3600
            with suppress(KSPDError):  # The index may be busy, or read-only.
                expire(self._store)

    def after_small_change(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            status = self._process.poll() if self._process else 0
            if status is None or (status and time.monotonic() < self._started + _SECONDS_AFTER_A_FAILURE):
                return
            needs_optimizing, needs_calibrating = self._store.read(_due, self._store)
            if needs_calibrating and not self._store.folder:  # Another process would not have the model.
                draw_due_queries(self._store, self._model)
            if (needs_optimizing or needs_calibrating) and self._store.read(_is_quick, self._store):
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
    from .index import open_store
    from .rebuilding import refit_if_outgrown

    with suppress(KeyboardInterrupt):
        store = open_store(sys.argv[1], "cpu")
        outcomes = refit_if_outgrown(store, Processes.single("cpu")), catch_up(store, IndexModel(store, None, "cpu"))
        sys.exit(0 if all(outcomes) else 1)
