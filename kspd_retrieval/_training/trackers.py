"""Sending a run's figures to TensorBoard, Weights & Biases or MLflow, through Accelerate."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import (
    MLflowTracker,
    TensorBoardTracker,
    WandBTracker,
    get_available_trackers,
)

from .._errors import KSPDError
from .recipe import Recipe
from .recipe_files import flattened

_TRACKERS = {"tensorboard": TensorBoardTracker, "wandb": WandBTracker, "mlflow": MLflowTracker}

Log = Callable[[Mapping[str, float], int | None], None]
"""A function that records figures at a gradient step's number in the whole run. None stands for the latest one."""


def no_log(figures: Mapping[str, float], step: int | None) -> None:
    """The log of a job that no tracker follows."""


def require_trackers(recipe: Recipe) -> None:
    for name in recipe.train.trackers:
        if name not in map(str, get_available_trackers()):
            raise KSPDError(f"The tracker {name} is not installed. Run: pip install {name}")


@contextmanager
def tracking(recipe: Recipe, folder: Path | None) -> Iterator[Log]:
    """Start the recipe's trackers, and yield a function that logs to all of them.

    With no folder, no tracker is started and the function does nothing.
    """
    names = recipe.train.trackers if folder else []
    trackers: list[Any] = []
    latest = 0

    def log(figures: Mapping[str, float], step: int | None) -> None:
        nonlocal latest
        latest = latest if step is None else step
        for tracker in trackers:
            # MLflow does not allow "@" in the name of a metric.
            renamed = {name.replace("@", "_at_"): value for name, value in figures.items()}
            tracker.log(renamed, step=latest)

    with ExitStack() as stack:
        for name in names:
            PartialState()  # Every tracker needs Accelerate's global state, but not all create it.
            tracker_class = _TRACKERS[name]
            if tracker_class.requires_logging_directory:
                tracker = tracker_class("kspd", str(folder))
            else:
                tracker = tracker_class("kspd")
            tracker.start()
            stack.callback(tracker.finish)
            settings = {key: str(value) for key, value in flattened(recipe.model_dump())}
            tracker.store_init_configuration(settings)
            trackers.append(tracker)
        yield log
