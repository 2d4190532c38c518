"""Sending each epoch's figures to TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker, get_available_trackers

from .._errors import KSPDError
from .recipe import Recipe
from .recipe_files import flattened

_TRACKERS = {"tensorboard": TensorBoardTracker, "wandb": WandBTracker, "mlflow": MLflowTracker}

Log = Callable[[Mapping[str, float], int], None]
"""Takes an epoch's figures, and its number in the run."""


def require_trackers(recipe: Recipe) -> None:
    for name in recipe.train.trackers:
        if name not in map(str, get_available_trackers()):
            raise KSPDError(f"The tracker {name} is not installed. Run: pip install {name}")


@contextmanager
def tracking(recipe: Recipe, folder: Path | None) -> Iterator[Log]:
    """With no folder, nothing is sent."""
    trackers: list[Any] = []

    def log(figures: Mapping[str, float], number: int) -> None:
        for tracker in trackers:
            tracker.log({name.replace("@", "_at_"): value for name, value in figures.items()}, step=number)

    with ExitStack() as stack:
        for name in recipe.train.trackers if folder else []:
            PartialState()  # The trackers log through it, and not all of them create it.
            kind = _TRACKERS[name]
            tracker = kind("kspd", str(folder)) if kind.requires_logging_directory else kind("kspd")
            tracker.start()
            stack.callback(tracker.finish)
            tracker.store_init_configuration({key: str(value) for key, value in flattened(recipe.model_dump())})
            trackers.append(tracker)
        yield log
