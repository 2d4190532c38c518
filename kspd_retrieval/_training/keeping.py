"""Keeping a run's two checkpoints: the last one, for resuming, and the one that validated best."""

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
    """Writes and reads a run's checkpoints. With no folder, it keeps nothing.

    Only the main process touches the files, so several machines need no shared disk.
    """

    def __init__(self, objective: Objective, processes: Processes, folder: Path | None) -> None:
        self._objective = objective
        self._processes = processes
        self.folder = folder

    def resume(self) -> Checkpoint | None:
        """Load the last checkpoint's weights and return that checkpoint, if there is one."""
        last = self._read(LAST)
        if last is None:
            return None
        state = last.progress
        # The best checkpoint is needed only at the end, but a problem should not wait for hours.
        if state.best is not None and not self._has_best():
            warn(
                f"{self._file(BEST)} is missing, "
                "so the run keeps the best of the epochs that remain, or else the last one."
            )
            state.best = None
        self._load(last, LAST)
        say(f"Going on from {state.position}.")
        return last

    def keep_last(self, state: Progress, optimizer: OptimizerState) -> None:
        self._write(LAST, state, optimizer)

    def keep_if_best(self, state: Progress, figures: dict[str, float]) -> None:
        """Save the weights if their validation score is at least the best so far."""
        score = self._processes.from_main(lambda: figures.get("val score"))
        if score is not None and score >= (state.best or 0):
            state.best = score
            self._write(BEST, state, OptimizerState())

    def load_best(self, state: Progress) -> None:
        """Load the weights that validated best, if any were saved."""
        if state.best is None:
            return
        if best := self._read(BEST):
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

    def _has_best(self) -> bool:
        """Whether the best checkpoint exists. Raises if it is damaged."""
        return self._processes.from_main(lambda: self._read_file(BEST) is not None)

    def _read_file(self, name: str) -> Checkpoint | None:
        if self.folder is None or not self._file(name).exists():
            return None
        return load_checkpoint(self._file(name), f"Restore it, or delete it {_IF_DELETED[name]}.")

    def _read(self, name: str) -> Checkpoint | None:
        """Read a checkpoint in the main process, and send it to the others."""
        return self._processes.from_main(lambda: self._read_file(name))

    def _load(self, checkpoint: Checkpoint, name: str) -> None:
        try:
            load_weights(self._objective, checkpoint.weights)
        except RuntimeError as error:
            raise KSPDError(
                f"{self._file(name)} does not match this recipe and these classes "
                f"({str(error)[:300]}). "
                f"Restore the run's own checkpoint, or delete it {_IF_DELETED[name]}."
            ) from error

    def _write(self, name: str, state: Progress, optimizer: OptimizerState) -> None:
        def write() -> None:
            if self.folder:
                checkpoint = Checkpoint(stored_weights(self._objective), optimizer, state)
                save_checkpoint(self._file(name), checkpoint)

        self._processes.from_main(write)
