"""The training loop, which runs any list of phases."""

import itertools
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from .._console import duration, say
from .checkpoints import FIRST_FIT, Progress
from .keeping import Keeper
from .narration import epoch_figures, epoch_line, estimated_seconds
from .phases import Phase
from .trackers import Log
from .validation import Validation

_SIGTERM_STATUS = 143
# Reading a loss makes the host wait for the GPU and leaves its queue empty, so it is done rarely.
_STEPS_BETWEEN_READS = 100


@dataclass(frozen=True)
class Loop:
    """Runs phases in turn. After each epoch it validates, logs and saves."""

    keeper: Keeper
    validation: Validation
    log: Log
    _steps_before: dict[int, int] = field(default_factory=dict)  # By stage. The refit counts as one.

    def run(self, phases: list[Phase]) -> Progress:
        """Run the phases, continuing from the keeper's last checkpoint if there is one.

        The model ends with the weights that validated best, or else with the last ones. Each phase
        is removed from the list as it starts, so that its cache and optimizer are freed after it.
        """
        counts = itertools.accumulate((phase.epochs * phase.steps or phase.epochs for phase in phases), initial=0)
        self._steps_before.update(zip((phase.stage for phase in phases), counts, strict=False))
        saved = self.keeper.resume()
        if saved:
            state = saved.progress
            phases[:] = [phase for phase in phases if _is_unfinished(phase, state)]
        else:
            state = Progress(stage=FIRST_FIT)
        if phases and self.keeper.folder:
            say(f"Estimated training time: about {duration(estimated_seconds(phases, state))}.")

        while phases:
            phase = phases.pop(0)
            start = time.perf_counter()
            if phase.stage != state.stage:
                state.stage = phase.stage
                state.step = 0
                saved = None  # Its optimizer state belongs to an earlier phase.
            phase.begin(saved)
            if phase.epochs:
                # Fill any cache now, so that this does not count towards the first epoch's time.
                phase.reads.source.prepare(self.validation.views)
            else:
                self._keep_first_fit(phase, state)
            while state.epochs_done < phase.epochs:
                if phase.steps:  # The refit does its work in `begin`, so its clock keeps running.
                    start = time.perf_counter()
                self._run_epoch(phase, state, start)
        self.keeper.load_best(state)
        return state

    def _keep_first_fit(self, phase: Phase, state: Progress) -> None:
        """Validate and save the first fit.

        It competes for the best checkpoint too, because with thousands of classes the first
        gradient steps can make the model worse.
        """
        if self.keeper.folder:
            figures = epoch_figures(phase, state, self.validation(phase.reads))
            say(epoch_line(phase, 0, figures, 0))
            self.keeper.keep_if_best(state, figures)
            self.keeper.keep_last(state, phase.state())

    def _run_epoch(self, phase: Phase, state: Progress, start: float) -> None:
        """Run the rest of the current epoch, and save. On SIGTERM, save after the step and exit."""
        epoch = state.epochs_done
        processes = phase.reads.processes
        with _watching_sigterm() as signalled:
            for _ in phase.take_steps(epoch, state.step - epoch * phase.steps):
                state.step += 1
                if state.step % _STEPS_BETWEEN_READS == 0:
                    self._read_steps(phase, state, epoch)
                if processes.any(signalled.is_set()):
                    break
            # This raises if a loss was not finite, so it must come before any checkpoint.
            self._read_steps(phase, state, epoch)
            if state.step == (epoch + 1) * phase.steps:
                self._end_epoch(phase, state, start)
            self.keeper.keep_last(state, phase.state())
        if processes.any(signalled.is_set()):
            say(f"Stopped at {state.position}. To continue, run the same command with --resume.")
            raise SystemExit(_SIGTERM_STATUS)

    def _read_steps(self, phase: Phase, state: Progress, epoch: int) -> None:
        steps = phase.read_steps(epoch)
        state.add_terms([step.terms for step in steps])
        for step in steps:
            figures = {f"step {name}": value for name, value in step.terms.items()}
            self.log(figures | {"lr": step.lr}, self._steps_before[phase.stage] + step.number)

    def _end_epoch(self, phase: Phase, state: Progress, start: float) -> None:
        epoch = state.epochs_done
        has_checkpoints = self.keeper.folder is not None
        phase.objective.eval()
        phase.reads.encoder.eval()
        # Without checkpoints there is no best epoch to keep, so only the last one is validated.
        validated = {}
        if has_checkpoints or epoch + 1 == phase.epochs:
            validated = self.validation(phase.reads)
        figures = epoch_figures(phase, state, validated)
        seconds = time.perf_counter() - start
        state.end_epoch(figures, seconds)
        self.log(figures, self._steps_before[phase.stage] + max(1, state.step))
        if has_checkpoints:
            say(epoch_line(phase, epoch, figures, seconds))
        self.keeper.keep_if_best(state, figures)


def _is_unfinished(phase: Phase, state: Progress) -> bool:
    if phase.stage == state.stage:
        return phase.epochs > state.epochs_done
    return phase.stage > state.stage


@contextmanager
def _watching_sigterm() -> Iterator[threading.Event]:
    """An event that SIGTERM sets, so that the loop can stop between two steps."""
    signalled = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        # Only the main thread may install a signal handler.
        yield signalled
        return
    earlier = signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    try:
        yield signalled
    finally:
        signal.signal(signal.SIGTERM, earlier)
