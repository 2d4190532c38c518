"""A run's two checkpoints: the last, to resume from, and the one that validated best."""

from pathlib import Path

from .._console import say, warn
from .._distributed import Processes
from .._errors import KSPDError
from .checkpoints import (
    BEST,
    FIRST_FIT,
    LAST,
    PHASE_NAMES,
    REFIT,
    Checkpoint,
    Progress,
    load_checkpoint,
    save_checkpoint,
)
from .objective import Objective
from .optimizer import OptimizerState
from .restoring import load_weights, stored_weights

_IF_DELETED = {
    LAST: "to start the run again",
    BEST: "to keep the best of the epochs that remain, or else the last one",
}


class Keeper:
    """Only the main process reads and writes, so the machines need share no disk. With no folder, nothing is kept."""

    def __init__(self, objective: Objective, processes: Processes, folder: Path | None) -> None:
        self._objective, self._processes, self.folder = objective, processes, folder

    def resume(self) -> Checkpoint | None:
        """Load the last checkpoint's weights, if there is one."""
        if (last := self._read(LAST)) is None:
            return None
        state = last.progress
        # Checked now, and not after the hours that remain.
        if state.best is not None and not self._processes.from_main(lambda: self._read_here(BEST) is not None):
            warn(f"{self._file(BEST)} is missing, so the run keeps the best epoch from here on, or the last.")
            state.best = None
        self._load(last, LAST)
        say(f"Going on from {state.position}.")
        return last

    def keep_last(self, state: Progress, optimizer: OptimizerState) -> None:
        self._write(LAST, state, optimizer)

    def keep_if_best(self, state: Progress, figures: dict[str, float]) -> None:
        """Of equal scores, the later is kept."""
        score = self._processes.from_main(lambda: figures.get("val score"))
        if score is not None and score >= (state.best or 0):
            state.best = score
            self._write(BEST, state, OptimizerState())

    def load_best(self, state: Progress) -> None:
        if state.best is not None and (best := self._read(BEST)):
            self._load(best, BEST)
            name = PHASE_NAMES[best.progress.stage]
            if best.progress.stage in (FIRST_FIT, REFIT):
                kept = f"the {name}"
            else:
                kept = f"epoch {best.progress.epochs_done} of {name}"
            say(f"Keeping {kept}, which scored best on the validation images.")

    def _file(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / "checkpoints" / name

    def _read_here(self, name: str) -> Checkpoint | None:
        if self.folder is None or not self._file(name).exists():
            return None
        return load_checkpoint(self._file(name), f"Restore it, or delete it {_IF_DELETED[name]}.")

    def _read(self, name: str) -> Checkpoint | None:
        return self._processes.from_main(lambda: self._read_here(name))

    def _load(self, checkpoint: Checkpoint, name: str) -> None:
        try:
            load_weights(self._objective, checkpoint.weights)
        except RuntimeError as error:
            raise KSPDError(
                f"{self._file(name)} is not of this recipe and these classes ({str(error)[:300]}). "
                f"Restore the run's own, or delete it {_IF_DELETED[name]}."
            ) from error

    def _write(self, name: str, state: Progress, optimizer: OptimizerState) -> None:
        def write() -> None:
            if self.folder:
                save_checkpoint(self._file(name), Checkpoint(stored_weights(self._objective), optimizer, state))

        self._processes.from_main(write)
