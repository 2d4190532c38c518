"""Accelerate for one run: its precision, its DDP settings and its trackers."""

import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import get_available_trackers

from .._embedding import Feed
from .._errors import KSPDError
from .recipe import Recipe
from .recipe_files import flattened


def require_trackers(recipe: Recipe) -> None:
    """Accelerate would pass over a tracker that is not installed."""
    for name in recipe.train.trackers:
        if name not in map(str, get_available_trackers()):
            raise KSPDError(f"The tracker {name} is not installed. Run: pip install {name}")


@contextmanager
def accelerating(feed: Feed, recipe: Recipe, folder: Path | None) -> Iterator[Accelerator]:
    # Accelerate keeps one state for the whole process, and refuses a second run with another precision or device.
    AcceleratorState._reset_state(reset_partial_state=feed.processes.count == 1)
    accelerator = Accelerator(
        cpu=feed.processes.device.type == "cpu",
        device_placement=False,
        mixed_precision="no" if feed.precision == "fp32" else feed.precision,
        log_with=list(recipe.train.trackers) or None if folder else None,
        project_dir=folder,
        # The only buffers that change are computed from the global batch.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
    )
    # torch has renamed that argument, and Accelerate cannot pass the new name.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
    accelerator.init_trackers("kspd", {key: str(value) for key, value in flattened(recipe.model_dump())})
    try:
        yield accelerator
    finally:
        for tracker in accelerator.trackers:  # `end_training` would close the process group as well.
            tracker.finish()
        AcceleratorState._reset_state(reset_partial_state=feed.processes.count == 1)
        GradientState._reset_state()


@contextmanager
def watching_sigterm() -> Iterator[threading.Event]:
    """An event that SIGTERM sets, so that the loop can stop between two steps."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    earlier = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, earlier)
