"""The one training loop, which runs any list of phases."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .._console import duration, say
from .checkpoints import Progress
from .keeping import Keeper
from .narration import epoch_figures, epoch_line, estimated_seconds
from .phases import Phase
from .trackers import Log
from .validation import Validation

_SIGTERM_STATUS = 143


def run_loop(phases: list[Phase], keeper: Keeper, validation: Validation, log: Log) -> Progress:
    """Go on from the keeper's last checkpoint. The model ends with the weights that validated best, or the last.

    Each phase is taken off the list as it starts, so that its cache and its optimizer end with it.
    """
    saved = keeper.resume()
    state = saved.progress if saved else Progress(stage=0)
    if saved:  # What remains is the later stages, and this one if it has epochs left.
        phases[:] = [phase for phase in phases if (phase.stage, phase.epochs) > (state.stage, state.epochs_done)]
    if phases and keeper.folder:
        say(f"Estimated time: about {duration(estimated_seconds(phases, state))}.")

    while phases:
        phase, clock = phases.pop(0), time.perf_counter()
        if phase.stage != state.stage:
            state.stage, state.step, saved = phase.stage, 0, None
        phase.begin(saved)
        if not phase.epochs:
            keeper.keep_last(state, phase.state())
        for epoch in range(state.epochs_done, phase.epochs):
            with _watching_sigterm() as signalled:
                start = time.perf_counter()
                stopping = _take_steps(phase, epoch, state, signalled)
                if state.step == (epoch + 1) * phase.steps:
                    # Without checkpoints there is no best epoch to keep, and only the last one's figures matter.
                    validates = keeper.folder is not None or epoch + 1 == phase.epochs
                    row = epoch_figures(phase, state, validation(phase.reads) if validates else {})
                    state.end_epoch(row, time.perf_counter() - clock)
                    log(row, len(state.history))
                    if keeper.folder:
                        say(epoch_line(phase, epoch, row, time.perf_counter() - start))
                    keeper.keep_if_best(state)
                keeper.keep_last(state, phase.state())
            if stopping or phase.reads.processes.any(signalled.is_set()):
                say(f"Stopped after step {state.step:,} of stage {state.stage}. Give the same command with --resume.")
                raise SystemExit(_SIGTERM_STATUS)
            clock = time.perf_counter()
    keeper.load_best(state)
    return state


def _take_steps(phase: Phase, epoch: int, state: Progress, signalled: threading.Event) -> bool:
    """The rest of the epoch. Returns whether a signal cut it short."""
    try:
        for terms in phase.take_steps(epoch, state.step - epoch * phase.steps):
            state.count_step(terms)
            if phase.reads.processes.any(signalled.is_set()):
                return True
        return False
    finally:
        phase.objective.eval()
        phase.reads.encoder.eval()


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
