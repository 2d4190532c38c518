"""A run's whole state in one safetensors file, replaced atomically and free of pickle."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .._errors import KSPDError, require_format
from .._files import atomically
from .optimizer import OptimizerState

FORMAT_VERSION = 1
LAST, BEST = "last.safetensors", "best.safetensors"

# The history and the checkpoints store a phase's number under the name `stage`.
FIRST_FIT, HEAD_TRAINING, FINE_TUNING, REFIT = range(4)
PHASE_NAMES = ("first fit", "head training", "fine-tuning", "refit")


@dataclass
class Progress:
    """Where a run stands. With the recipe's seed, this fixes every later batch and random number.

    Attributes:
        step: The steps done in `stage`.
        sums: Of each term of the loss, over the current epoch's steps.
        history: A row of figures for each finished epoch, and one for stage three.
        best: The highest validation score so far.
    """

    stage: int
    step: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    best: float | None = None

    @property
    def position(self) -> str:
        """Where the run stands, in words, such as "step 120 of fine-tuning"."""
        if self.stage in (FIRST_FIT, REFIT):
            return f"the end of the {PHASE_NAMES[self.stage]}"
        return f"step {self.step:,} of {PHASE_NAMES[self.stage]}"

    @property
    def epochs_done(self) -> int:
        """The number of finished epochs in the current phase."""
        return sum(row["stage"] == self.stage for row in self.history)

    def add_terms(self, steps: list[dict[str, float]]) -> None:
        for terms in steps:
            self.sums |= {name: self.sums.get(name, 0) + value for name, value in terms.items()}

    def end_epoch(self, figures: dict[str, float], seconds: float) -> None:
        self.history.append({"stage": self.stage, "epoch": self.epochs_done + 1, **figures, "seconds": seconds})
        self.sums = {}


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    optimizer: OptimizerState
    progress: Progress


def save_checkpoint(file: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"weights.{name}": value for name, value in checkpoint.weights.items()}
    if not all(value.sum().isfinite() for value in tensors.values()):
        raise KSPDError(
            "The weights are not finite. The last good checkpoint is kept. Lower train.lr or train.head_lr."
        )
    plain: dict[str, Any] = {}
    for kind, states in (("optimizer", checkpoint.optimizer.weights), ("groups", checkpoint.optimizer.groups)):
        for number, state in states.items():
            for name, value in state.items():
                (tensors if isinstance(value, Tensor) else plain)[f"{kind}.{number}.{name}"] = value
    state = {"plain": plain, "scaler": checkpoint.optimizer.scaler, "progress": asdict(checkpoint.progress)}
    metadata = {"format_version": str(FORMAT_VERSION), "state": json.dumps(state)}
    with atomically(file) as partial:
        try:
            save_file({name: value.detach().cpu().contiguous() for name, value in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise KSPDError(f"Cannot write {file} ({error}). Free some space, and go on with --resume.") from error


def load_checkpoint(file: Path, remedy: str = "Restore it.") -> Checkpoint:
    try:
        with safe_open(file, "pt") as stored:
            require_format(str(file), int(stored.metadata()["format_version"]), FORMAT_VERSION)
            state = json.loads(stored.metadata()["state"])
            # Copied out of the mapped file, which the next checkpoint replaces.
            values = {name: stored.get_tensor(name).clone() for name in stored.keys()} | state["plain"]  # noqa: SIM118
        weights = {}
        numbered: dict[str, dict[int, dict[str, Any]]] = {"optimizer": {}, "groups": {}}
        for key, value in values.items():
            kind, _, name = key.partition(".")
            if kind == "weights":
                weights[name] = value
            else:
                number, _, name = name.partition(".")
                numbered[kind].setdefault(int(number), {})[name] = value
        optimizer = OptimizerState(numbered["optimizer"], numbered["groups"], state["scaler"])
        return Checkpoint(weights, optimizer, Progress(**state["progress"]))
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise KSPDError(f"{file} is damaged ({error}). {remedy}") from error
