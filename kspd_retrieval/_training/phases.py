"""The phases of a run. Each says what it reads and what it changes, and one loop runs any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from .._console import progress
from .._data import Batch
from .._distributed import to_device
from .._embedding import Runner, fit_to_classes, initialize_pools
from .._errors import KSPDError, is_out_of_memory
from .._models import is_batch_norm
from .checkpoints import PHASE_NAMES, Checkpoint
from .examples import Examples, TrainingBatch
from .gradient import Gradient
from .objective import Objective
from .optimizer import OptimizerState, create_optimizer, restore, state_of
from .recipe import Recipe
from .restoring import transposed_weights

_OVERFLOWS_IN_A_ROW = 20

Terms = dict[str, float]


@dataclass(kw_only=True)
class Phase(ABC):
    """One part of a run.

    Attributes:
        stage: Its number in the run's history and checkpoints.
        epochs: Each ends in a row of the history. A fit has one, or none if it only starts the run.
        reads: Gives the images, or whatever is cached of them.
        passes: Its cost, in forward passes over the training images.
    """

    stage: int
    epochs: int
    reads: Runner
    passes: float
    recipe: Recipe
    examples: Examples
    objective: Objective

    @property
    def steps(self) -> int:
        """In an epoch."""
        return 0

    @abstractmethod
    def begin(self, saved: Checkpoint | None) -> None:
        """The work before the first step, with the model in evaluation mode. `saved` is from within this phase."""

    def take_steps(self, epoch: int, first: int) -> Iterator[None]:
        """The epoch from its step `first` on. Yields after each step, for which it does not wait."""
        yield from ()

    def read_terms(self, epoch: int) -> list[Terms]:
        """The terms of the loss for each step since the last call. This waits for the device."""
        return []

    def state(self) -> OptimizerState:
        """What a checkpoint needs beside the weights."""
        return OptimizerState()


@dataclass(kw_only=True)
class Fit(Phase):
    """Changes the neck and the classifier, in closed form. It takes no steps.

    Attributes:
        maps: A runner that can give the backbone's maps, which `reads` may have cached past.
        starts_pools: Whether it first fits the pools' reductions and codebooks.
    """

    maps: Runner
    starts_pools: bool

    def begin(self, saved: Checkpoint | None) -> None:
        recipe, views = self.recipe, self.examples.views
        if self.starts_pools:
            self.maps.source.prepare(views)  # In the order in which a resumed run would, so that both round alike.
            initialize_pools(self.maps, views)
        fit_to_classes(
            self.reads,
            views,
            self.examples.view_targets,
            recipe.train.whitening,
            unseen=recipe.data.protocol == "unseen",
            maps=self.maps,
            # On the whole descriptor, the paper's classifier starts at random.
            classifier=recipe.model.head != "paper" or recipe.model.embed_dim > 0,
        )
        self.reads.processes.copy_from_main(self.objective)


@dataclass(kw_only=True)
class Descent(Phase):
    """Changes the weights `changes`, by gradient steps.

    Attributes:
        augments: Whether the backbone gets the recipe's random crops, and uses any dropout of its own.
    """

    changes: list[nn.Parameter]
    augments: bool

    @property
    def steps(self) -> int:
        return self.examples.steps

    def begin(self, saved: Checkpoint | None) -> None:
        settings, encoder, processes = self.recipe.train, self.reads.encoder, self.reads.processes
        self.reads.source.prepare(self.examples.views)
        self.objective.requires_grad_(False)
        for parameter in self.changes:
            parameter.requires_grad_()
        self._scaler = GradScaler(processes.device.type, enabled=encoder.precision == "fp16")
        self._optimizer, self._schedule = create_optimizer(
            self.objective, settings, self.epochs * self.steps, self._scaler
        )
        if saved:
            restore(self._optimizer, self._scaler, saved.optimizer, transposed_weights(self.objective, saved.weights))
        self._gradient = Gradient(
            encoder, self.objective, processes, self._scaler, settings.micro_batch_size, settings.compile
        )
        self._unread: list[dict[str, Tensor]] = []
        self._overflows = 0

    def state(self) -> OptimizerState:
        return state_of(self._optimizer, self._scaler)

    def take_steps(self, epoch: int, first: int) -> Iterator[None]:
        crops = self.augments and self.recipe.data.augment == "crop"
        batches = self.examples.epoch(self.stage, epoch, crops)[first:]
        shares = self.reads.source.load([batch.views for batch in batches])
        self._set_modes()
        steps = zip(progress(batches, f"Epoch {epoch + 1}"), shares, strict=True)
        for number, (batch, share) in enumerate(steps, epoch * self.steps + first + 1):
            self._schedule.step_update(number)
            self._unread.append({name: term.detach() for name, term in self._backward(batch, share).items()})
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            yield

    def read_terms(self, epoch: int) -> list[Terms]:
        unread, self._unread, counted = self._unread, [], []
        for step in unread:
            terms = dict(zip(step, torch.stack(list(step.values())).tolist(), strict=True))
            # In fp16 the scaler skips a step that overflows, and only a run of them is a fault.
            self._overflows = 0 if math.isfinite(terms["loss"]) else self._overflows + 1
            if self._overflows > (_OVERFLOWS_IN_A_ROW if self._scaler.is_enabled() else 0):
                raise self._diverged(terms, epoch)
            if not self._overflows:
                counted.append(terms)
        return counted

    def _backward(self, batch: TrainingBatch, share: Batch) -> dict[str, Tensor]:
        try:
            return self._gradient(share, to_device(batch.targets, self.reads.processes.device), batch.seed)
        except (RuntimeError, MemoryError) as error:
            if self.recipe.train.compile and type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                cause = str(error).strip().partition("\n")[0]
                raise KSPDError(f"torch.compile failed ({cause}). Go on with --resume train.compile=false.") from error
            if not is_out_of_memory(error):
                raise
            size = min(len(share.problems), self.recipe.train.micro_batch_size or len(share.problems))
            smaller = f"Give the same command with --resume and train.micro_batch_size={size // 2}"
            remedy = smaller if size > 1 else "Start a new run with a lower data.image_size or train.batch_size"
            raise KSPDError(f"Memory ran out in a training step on {size} images at once. {remedy}.") from error

    def _set_modes(self) -> None:
        """The backbone's batch norms keep their statistics, so no image depends on the others in its micro-batch."""
        encoder = self.reads.encoder
        self.objective.train()
        for backbone in filter(None, (encoder.model.backbone, encoder.cut)):
            for module in backbone.modules():
                module.training = self.augments and not is_batch_norm(module)

    def _diverged(self, terms: Terms, epoch: int) -> KSPDError:
        names = [name for name, value in terms.items() if name != "loss" and not math.isfinite(value)]
        cause = f"the weights or the activations overflow in {self.reads.encoder.precision}"
        return KSPDError(
            f"The loss is not finite in epoch {epoch + 1} of {PHASE_NAMES[self.stage]} ({', '.join(names)}): "
            f"{cause}, or a loss's options are too large. The last good checkpoint is kept. Start a new run "
            "with a lower train.lr and train.head_lr, or with train.precision=fp32."
        )
