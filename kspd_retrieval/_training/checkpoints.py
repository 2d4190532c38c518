"""Saving and loading a checkpoint: a run's whole state in one safetensors file.

The file is replaced atomically, and it contains no pickle. Its values are named `weights.NAME`,
`optimizer.NUMBER.NAME` and `groups.NUMBER.NAME`. Whatever is not a tensor is stored as JSON in
the file's metadata.
"""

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
LAST = "last.safetensors"
BEST = "best.safetensors"

# The history and the checkpoints store a phase's number under the name `stage`.
FIRST_FIT, HEAD_TRAINING, FINE_TUNING, REFIT = range(4)
PHASE_NAMES = ("first fit", "head training", "fine-tuning", "refit")


@dataclass
class Progress:
    """How far a run has come. With the recipe's seed, this determines every later batch.

    Attributes:
        stage: The number of the current phase, from 0 to 3.
        step: The number of steps taken in that phase.
        sums: Each term of the loss, summed over the steps of the current epoch.
        history: One row of figures for each finished epoch, and one for the refit.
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
        """Add the loss terms of several steps to `sums`."""
        for terms in steps:
            for name, value in terms.items():
                self.sums[name] = self.sums.get(name, 0) + value

    def end_epoch(self, figures: dict[str, float], seconds: float) -> None:
        """Append the epoch's row to the history, and reset `sums`."""
        row = {"stage": self.stage, "epoch": self.epochs_done + 1, **figures, "seconds": seconds}
        self.history.append(row)
        self.sums = {}


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    optimizer: OptimizerState
    progress: Progress


def save_checkpoint(file: Path, checkpoint: Checkpoint) -> None:
    """Replace `file` with the checkpoint. Raises instead if any weight is not finite."""
    tensors = {f"weights.{name}": value for name, value in checkpoint.weights.items()}
    if not all(value.sum().isfinite() for value in tensors.values()):
        raise KSPDError(
            "The weights are not finite. The last good checkpoint is kept. Lower train.lr or train.head_lr."
        )
    optimizer = checkpoint.optimizer
    non_tensors: dict[str, Any] = {}
    for kind, states in (("optimizer", optimizer.weights), ("groups", optimizer.groups)):
        for number, state in states.items():
            for name, value in state.items():
                key = f"{kind}.{number}.{name}"
                if isinstance(value, Tensor):
                    tensors[key] = value
                else:
                    non_tensors[key] = value
    progress = asdict(checkpoint.progress)
    state = {"plain": non_tensors, "scaler": optimizer.scaler, "progress": progress}
    metadata = {"format_version": str(FORMAT_VERSION), "state": json.dumps(state)}
    on_cpu = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    with atomically(file) as partial:
        try:
            save_file(on_cpu, partial, metadata)
        except SafetensorError as error:
            raise KSPDError(f"Cannot write {file} ({error}). Free some space, and continue with --resume.") from error


def load_checkpoint(file: Path, remedy: str = "Restore it.") -> Checkpoint:
    """Read a checkpoint. If the file is damaged, `remedy` ends the error's message."""
    try:
        with safe_open(file, "pt") as stored:
            require_format(str(file), int(stored.metadata()["format_version"]), FORMAT_VERSION)
            state = json.loads(stored.metadata()["state"])
            # Copy the tensors out of the memory-mapped file, which the next checkpoint replaces.
            names = stored.keys()
            tensors = {name: stored.get_tensor(name).clone() for name in names}
        weights = {}
        numbered: dict[str, dict[int, dict[str, Any]]] = {"optimizer": {}, "groups": {}}
        for key, value in (tensors | state["plain"]).items():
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
