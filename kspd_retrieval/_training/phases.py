"""The two kinds of training phase: a `Fit` in closed form, and a `Descent` by gradient steps.

The first fit and the refit are `Fit`s. Head training and fine-tuning are `Descent`s.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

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


class Step(NamedTuple):
    """A step's number in its phase, its loss terms, and the rate of the backbone's last layer, or else of the neck."""

    number: int
    terms: Terms
    lr: float


@dataclass(kw_only=True)
class Phase(ABC):
    """One part of a run. `Loop` calls `begin` once, and then `take_steps` for each epoch.

    Attributes:
        stage: The phase's number in the run's history and checkpoints, from 0 to 3.
        epochs: The number of epochs, each of which adds a row to the history. The first fit has
            none, and the refit has one, with no steps in it.
        reads: The runner that supplies the images, or the outputs that are cached for them.
        passes: The phase's cost, in forward passes over the training images.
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
        """The number of gradient steps in an epoch."""
        return 0

    @abstractmethod
    def begin(self, saved: Checkpoint | None) -> None:
        """Do the work that comes before the first step. The model is in evaluation mode.

        Args:
            saved: The checkpoint to resume from, if it was written during this phase.
        """

    def take_steps(self, epoch: int, first: int) -> Iterator[None]:
        """Run an epoch from its step `first`. Yields after each step, without waiting for a GPU."""
        yield from ()

    def read_steps(self, epoch: int) -> list[Step]:
        """Returns the steps since the last call. This waits for the device."""
        return []

    def state(self) -> OptimizerState:
        """What a checkpoint needs besides the weights."""
        return OptimizerState()


@dataclass(kw_only=True)
class Fit(Phase):
    """Fits the neck and the classifier in closed form. It takes no gradient steps.

    Attributes:
        maps: A runner that can supply the backbone's feature maps. `reads` cannot do so if it
            starts from cached descriptors.
        starts_pools: Whether it first fits the pools' reductions and codebooks.
    """

    maps: Runner
    starts_pools: bool

    def begin(self, saved: Checkpoint | None) -> None:
        recipe = self.recipe
        views = self.examples.views
        if self.starts_pools:
            # Fill the cache in the order that a resumed run would use, so that both round alike.
            self.maps.source.prepare(views)
            initialize_pools(self.maps, views)
        fit_to_classes(
            self.reads,
            views,
            self.examples.view_targets,
            recipe.train.whitening,
            unseen=recipe.data.protocol == "unseen",
            maps=self.maps,
            # With no compression, the paper's classifier starts from random weights.
            classifier=recipe.model.head != "paper" or recipe.model.embed_dim > 0,
        )
        self.reads.processes.copy_from_main(self.objective)


@dataclass(kw_only=True)
class Descent(Phase):
    """Trains some of the weights by gradient steps.

    Attributes:
        changes: The weights to train. All the others are frozen.
        augments: Whether the backbone gets the recipe's random crops, and uses its own dropout.
    """

    changes: list[nn.Parameter]
    augments: bool

    @property
    def steps(self) -> int:
        return self.examples.steps

    def begin(self, saved: Checkpoint | None) -> None:
        settings = self.recipe.train
        encoder = self.reads.encoder
        processes = self.reads.processes
        self.reads.source.prepare(self.examples.views)
        self.objective.requires_grad_(False)
        for parameter in self.changes:
            parameter.requires_grad_()
        self._scaler = GradScaler(processes.device.type, enabled=encoder.precision == "fp16")
        self._optimizer, self._schedule = create_optimizer(
            self.objective, settings, self.epochs * self.steps, self._scaler
        )
        if saved:
            transposed = transposed_weights(self.objective, saved.weights)
            restore(self._optimizer, self._scaler, saved.optimizer, transposed)
        self._gradient = Gradient(
            encoder,
            self.objective,
            processes,
            self._scaler,
            settings.micro_batch_size,
            settings.compile,
        )
        self._unread: list[tuple[int, dict[str, Tensor], float]] = []  # The terms are still on the device.
        model, groups = encoder.model, self._optimizer.param_groups
        group_of = {weight: group for group in groups for weight in group["params"]}
        learning = [weight for weight in (*model.neck.parameters(), *model.backbone.parameters()) if weight in group_of]
        self._reported = group_of[learning[-1]] if learning else groups[0]
        self._overflows = 0

    def state(self) -> OptimizerState:
        return state_of(self._optimizer, self._scaler)

    def take_steps(self, epoch: int, first: int) -> Iterator[None]:
        crops = self.augments and self.recipe.data.augment == "crop"
        batches = self.examples.epoch(self.stage, epoch, crops)[first:]
        shares = self.reads.source.load([batch.views for batch in batches])
        self._set_modes()
        steps = zip(progress(batches, f"Epoch {epoch + 1}"), shares, strict=True)
        steps_done = epoch * self.steps + first
        for number, (batch, share) in enumerate(steps, start=steps_done + 1):
            self._schedule.step_update(number)
            self._unread.append((number, self._backward(batch, share), self._reported["lr"]))
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self._optimizer.zero_grad()
            yield

    def read_steps(self, epoch: int) -> list[Step]:
        unread = self._unread
        self._unread = []
        # In fp16 the scaler skips a step that overflows, so only many in a row are an error.
        tolerated = _OVERFLOWS_IN_A_ROW if self._scaler.is_enabled() else 0
        finite_steps = []
        for number, step, lr in unread:
            values = torch.stack(list(step.values())).tolist()
            terms = dict(zip(step, values, strict=True))
            if math.isfinite(terms["loss"]):
                self._overflows = 0
                finite_steps.append(Step(number, terms, lr))
            else:
                self._overflows += 1
                if self._overflows > tolerated:
                    raise self._diverged(terms, epoch)
        return finite_steps

    def _backward(self, batch: TrainingBatch, share: Batch) -> dict[str, Tensor]:
        """Compute the batch's gradient, and return the terms of its loss, detached."""
        try:
            targets = to_device(batch.targets, self.reads.processes.device)
            terms = self._gradient(share, targets, batch.seed)
        except (RuntimeError, MemoryError) as error:
            from_compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
            if self.recipe.train.compile and from_compiler:
                cause = str(error).strip().partition("\n")[0]
                raise KSPDError(
                    f"torch.compile failed ({cause}). Continue with --resume train.compile=false."
                ) from error
            if is_out_of_memory(error):
                raise self._out_of_memory(len(share.problems)) from error
            raise
        return {name: term.detach() for name, term in terms.items()}

    def _set_modes(self) -> None:
        """Switch to training mode, except for the backbone's batch norms.

        Those keep their statistics, so that no image depends on the others in its micro-batch.
        The whole backbone stays in evaluation mode unless the phase `augments`.
        """
        encoder = self.reads.encoder
        self.objective.train()
        for backbone in filter(None, (encoder.model.backbone, encoder.cut)):
            for module in backbone.modules():
                module.training = self.augments and not is_batch_norm(module)

    def _out_of_memory(self, share_size: int) -> KSPDError:
        size = min(share_size, self.recipe.train.micro_batch_size or share_size)
        if size > 1:
            remedy = f"Run the same command with --resume and train.micro_batch_size={size // 2}"
        else:
            remedy = "Start a new run with a lower data.image_size or train.batch_size"
        return KSPDError(f"Memory ran out in a training step on {size} images at once. {remedy}.")

    def _diverged(self, terms: Terms, epoch: int) -> KSPDError:
        not_finite = [name for name in terms if name != "loss" and not math.isfinite(terms[name])]
        return KSPDError(
            f"The loss is not finite in epoch {epoch + 1} of {PHASE_NAMES[self.stage]} "
            f"({', '.join(not_finite)}). Either the weights or activations overflow in "
            f"{self.reads.encoder.precision}, or a loss's options are too large. "
            "The last good checkpoint is kept. Start a new run with a lower train.lr and "
            "train.head_lr, or with train.precision=fp32."
        )
