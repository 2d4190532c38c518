"""The one training loop, which runs any list of phases."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._console import duration, say
from .checkpoints import Progress
from .keeping import Keeper
from .narration import epoch_figures, epoch_line, estimated_seconds
from .phases import Phase
from .trackers import Log
from .validation import Validation

_SIGTERM_STATUS = 143
# Reading a loss makes the host wait for the device, which then has nothing queued.
_STEPS_BETWEEN_READS = 100


@dataclass(frozen=True)
class Loop:
    """Runs phases in turn. After each epoch it validates, logs and saves."""

    keeper: Keeper
    validation: Validation
    log: Log

    def run(self, phases: list[Phase]) -> Progress:
        """Go on from the keeper's last checkpoint. The model ends with the weights that validated best, or the last.

        Each phase is taken off the list as it starts, so that its cache and its optimizer end with it.
        """
        saved = self.keeper.resume()
        state = saved.progress if saved else Progress(stage=0)
        if saved:  # What remains is the later stages, and this one if it has epochs left.
            phases[:] = [phase for phase in phases if (phase.stage, phase.epochs) > (state.stage, state.epochs_done)]
        if phases and self.keeper.folder:
            say(f"Estimated training time: about {duration(estimated_seconds(phases, state))}.")

        while phases:
            phase, start = phases.pop(0), time.perf_counter()
            if phase.stage != state.stage:
                state.stage, state.step, saved = phase.stage, 0, None
            phase.begin(saved)
            if phase.epochs:  # Now, so that filling a cache does not count as the first epoch's time.
                phase.reads.source.prepare(self.validation.views)
            else:
                self._keep_start(phase, state)
            while state.epochs_done < phase.epochs:
                self._run_epoch(phase, state, time.perf_counter() if phase.steps else start)
        self.keeper.load_best(state)
        return state

    def _keep_start(self, phase: Phase, state: Progress) -> None:
        """The first fit competes for the best too: with thousands of classes, the first steps can make it worse."""
        if self.keeper.folder:
            figures = epoch_figures(phase, state, self.validation(phase.reads))
            say(epoch_line(phase, 0, figures, 0))
            self.keeper.keep_if_best(state, figures)
            self.keeper.keep_last(state, phase.state())

    def _run_epoch(self, phase: Phase, state: Progress, start: float) -> None:
        """The rest of the current epoch, or as much of it as comes before a SIGTERM."""
        epoch, processes = state.epochs_done, phase.reads.processes
        with _watching_sigterm() as signalled:
            for _ in phase.take_steps(epoch, state.step - epoch * phase.steps):
                state.step += 1
                if state.step % _STEPS_BETWEEN_READS == 0:
                    state.add_terms(phase.read_terms(epoch))
                if processes.any(signalled.is_set()):
                    break
            state.add_terms(phase.read_terms(epoch))  # Before any checkpoint, which a loss that is not finite forbids.
            if state.step == (epoch + 1) * phase.steps:
                self._end_epoch(phase, state, start)
            self.keeper.keep_last(state, phase.state())
        if processes.any(signalled.is_set()):
            say(f"Stopped at {state.position}. To continue, run the same command with --resume.")
            raise SystemExit(_SIGTERM_STATUS)

    def _end_epoch(self, phase: Phase, state: Progress, start: float) -> None:
        epoch, keeps = state.epochs_done, self.keeper.folder is not None
        phase.objective.eval()
        phase.reads.encoder.eval()
        # Without checkpoints there is no best epoch to keep, and only the last one's figures matter.
        validated = self.validation(phase.reads) if keeps or epoch + 1 == phase.epochs else {}
        figures, seconds = epoch_figures(phase, state, validated), time.perf_counter() - start
        state.end_epoch(figures, seconds)
        self.log(figures, len(state.history))
        if keeps:
            say(epoch_line(phase, epoch, figures, seconds))
        self.keeper.keep_if_best(state, figures)


@contextmanager
def _watching_sigterm() -> Iterator[threading.Event]:
    """An event that SIGTERM sets, so that the loop can stop between two steps."""
    signalled = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield signalled
        return
    earlier = signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    try:
        yield signalled
    finally:
        signal.signal(signal.SIGTERM, earlier)
