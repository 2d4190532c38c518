"""The one training loop: the head, then everything, then the head once more."""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from .._console import duration, progress, say
from .._data import Splits, balanced_batches, classes_of
from .._embedding import MAX_FITTED, Cache, View, cache_descriptors, collect, initialize_pools
from .._errors import KSPDError
from .._models import Cut
from .._pooling import unit
from .checkpoints import BEST, LAST, Checkpoint, Progress, load_checkpoint, save_checkpoint
from .launch import accelerating, watching_sigterm
from .objective import Objective
from .optimizer import begin_stage, restore, state_of
from .recipe import Recipe
from .start import fit_head
from .validation import Validation

_SIGTERM_STATUS = 143
_OVERFLOWS_IN_A_ROW = 20
_CACHED_BATCH = 64


@dataclass(frozen=True)
class _Batch:
    views: list[View]
    targets: Tensor
    seed: int


class Trainer:
    """Trains `objective.model` in place. With a `folder` it keeps checkpoints there, and goes on from the last.

    Every batch, crop and random number follows from the seed, the stage and the step. So a resumed run needs
    no generator's state, and the number of processes does not change the experiment.
    """

    def __init__(
        self, objective: Objective, cut: Cut, recipe: Recipe, splits: Splits, per_class: int, folder: Path | None
    ) -> None:
        self.objective, self.cut, self.recipe, self.per_class, self.folder = objective, cut, recipe, per_class, folder
        self.feed, self.model, self.processes = objective.feed, objective.model, objective.feed.processes
        numbers = {name: number for number, name in enumerate(classes_of(splits.train))}
        self.paths = [sample.path for sample in splits.train]
        self.targets = np.array([numbers[sample.label or ""] for sample in splits.train])
        self.flips = recipe.data.flips
        self.views = [View(path, flip) for flip in self.flips for path in self.paths]
        self.validation = Validation(splits, self.model.classes)
        self.epochs = {1: recipe.train.head_epochs, 2: recipe.train.epochs}
        self.steps = len(balanced_batches(self.targets, recipe.train.batch_size, per_class, [0]))
        # On more images than a fit can hold, the neck has had enough steps to follow the backbone.
        small = len(self.paths) <= MAX_FITTED
        self.refits = bool(recipe.train.refit and recipe.train.epochs and recipe.model.embed_dim and small)
        self.progress = Progress()
        self.descriptors: Cache | None = None
        self._resumed: Checkpoint | None = None

    def prepare(self, cache: Cache | None = None) -> None:
        """Load the last checkpoint, or with none fit the pools and the head to the images.

        Args:
            cache: The descriptors of an earlier run that had the same backbone, pools, images and seed.
        """
        resumed = self._resumed = self._load(LAST)
        if resumed:
            self.progress = resumed.progress
            say(f"Going on from step {self.progress.step:,} of stage {self.progress.stage}.")
        self._estimate()
        if not resumed:
            initialize_pools(self.feed, self.views)
        if self.recipe.train.cache and self.progress.stage == 1 and self.progress.step < self.epochs[1] * self.steps:
            self.descriptors = cache_descriptors(
                self.feed, self.views + self.validation.views, cache or Cache(self.processes)
            )
        if not resumed:
            self._fit_head()

    def _fit_head(self) -> None:
        fit_head(self.feed, self._described, self.views, np.tile(self.targets, len(self.flips)), self.recipe)
        self.processes.copy_from_main(self.objective)

    def train(self) -> Progress:
        """Afterwards the model holds the weights that validated best, or with no validation the last."""
        resumed, self._resumed = self._resumed, None
        with accelerating(self.feed, self.recipe, self.folder) as accelerator, watching_sigterm() as stop:
            for stage in range(self.progress.stage, 3):
                if stage > self.progress.stage:
                    self.progress.stage, self.progress.step, self.descriptors, resumed = stage, 0, None, None
                if self.progress.step < self.epochs[stage] * self.steps:
                    self._train_stage(accelerator, resumed, stop)
                    if self.processes.count > 1:  # A DDP wrapper's hooks stay on the weights as long as it lives.
                        accelerator.free_memory()
                        gc.collect()
        if self.refits and self.progress.stage < 3:
            self._refit()
        if self.progress.best is not None and (best := self._load(BEST)):
            row = best.progress.history[-1]
            say(f"Keeping stage {row['stage']}, epoch {row['epoch']}, which validated best.")
        self.model.eval()
        return self.progress

    def _load(self, name: str) -> Checkpoint | None:
        """Only the main process reads, so the machines need share no disk."""
        file = self.folder and self.folder / "checkpoints" / name
        checkpoint = self.processes.from_main(lambda: load_checkpoint(file) if file and file.exists() else None)
        if checkpoint:
            self.objective.load_state_dict(checkpoint.weights)
        return checkpoint

    def _save(self, name: str, optimizer: Any = None, scaler: Any = None) -> None:
        def write() -> None:
            if self.folder:
                states = *state_of(optimizer), scaler.state_dict() if scaler else {}
                checkpoint = Checkpoint(self.objective.state_dict(), *states, self.progress)
                save_checkpoint(self.folder / "checkpoints" / name, checkpoint)

        self.processes.from_main(write)

    def _estimate(self) -> None:
        """From one timed batch: a training step costs about three passes, and a cached epoch next to nothing."""
        if self.folder is None or self.progress.stage == 3:
            return
        pixels = torch.zeros(self.feed.batch_size, *self.model.pretrained_cfg["input_size"])
        for _ in range(2):  # The first pass warms up.
            start = time.perf_counter()
            with torch.no_grad():
                with self.feed.autocast():
                    maps = self.model.backbone(pixels.to(self.processes.device).normal_())
                self.model.describe([m.float() for m in maps]).sum().item()
        an_epoch = (time.perf_counter() - start) / len(pixels) * len(self.paths) / self.processes.count
        stage = self.progress.stage
        passes = [
            len(self.flips) if self.recipe.train.cache else self.epochs[1],
            3 * (self.epochs[2] - (self.progress.step / self.steps if stage == 2 else 0)),
            len(self.flips) * self.refits,
        ]
        say(f"Estimated time: about {duration(an_epoch * sum(passes[stage - 1 :]))}.")

    def _described(self, views: Sequence[View]) -> Iterator[Tensor]:
        if self.descriptors is None:
            return (batch.tensors[0] for batch in self.feed.describe(views))
        cache, starts = self.descriptors, range(0, len(views), _CACHED_BATCH)
        return (cache.get(views[start : start + _CACHED_BATCH])[0] for start in starts)

    def _batches(self, stage: int, epoch: int) -> list[_Batch]:
        settings, crops = self.recipe.train, stage == 2 and self.recipe.data.augment == "crop"
        order = balanced_batches(self.targets, settings.batch_size, self.per_class, [settings.seed, stage, epoch])
        seeds = np.random.default_rng([settings.seed, stage, epoch, 1]).integers(2**31, size=order.shape)
        return [
            _Batch(
                [
                    View(self.paths[i], self.flips[seed % len(self.flips)], seed if crops else None)
                    for i, seed in zip(row.tolist(), row_seeds.tolist(), strict=True)
                ],
                torch.from_numpy(self.targets[row]),
                int(row_seeds[0]),
            )
            for row, row_seeds in zip(order, seeds, strict=True)
        ]

    def _inputs(self, batches: list[_Batch]) -> Iterator[list[Tensor]]:
        if self.descriptors is not None:
            yield from (self.descriptors.get(batch.views) for batch in batches)
            return
        for inputs in self.feed.inputs(batch.views for batch in batches):
            inputs.require_read()
            yield inputs.tensors

    def _train_stage(self, accelerator: Accelerator, resumed: Checkpoint | None, stop: Event) -> None:
        state, stage = self.progress, self.progress.stage
        total = self.epochs[stage] * self.steps
        optimizer, schedule = begin_stage(self.objective, self.cut, self.recipe.train, stage, total)
        if optimizer is None:
            return
        if resumed:
            restore(optimizer, resumed.optimizer, resumed.groups)
            if accelerator.scaler and resumed.scaler:
                accelerator.scaler.load_state_dict(resumed.scaler)
        # Prepared for each stage: DDP knows only the weights that were trainable when it was made.
        objective, optimizer = accelerator.prepare(self.objective, optimizer)
        if self.descriptors is None:
            self.feed.prepare(self.views)

        overflows = 0
        for epoch in range(state.step // self.steps, self.epochs[stage]):
            start, batches = time.perf_counter(), self._batches(stage, epoch)[state.step % self.steps :]
            self._set_modes()
            for batch, tensors in zip(progress(batches, f"Epoch {epoch + 1}"), self._inputs(batches), strict=True):
                schedule.step_update(state.step + 1)
                with self.feed.running():
                    terms = objective(
                        tensors, batch.targets.to(self.processes.device), batch.seed, bool(self.descriptors)
                    )
                    if terms["loss"].requires_grad:
                        accelerator.backward(terms["loss"])
                values = dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))
                # In fp16 the scaler skips a step that overflows, and only a run of them is a fault.
                overflows = 0 if math.isfinite(values["loss"]) else overflows + 1
                if overflows > (_OVERFLOWS_IN_A_ROW if accelerator.scaler else 0):
                    raise self._diverged(values, epoch)
                optimizer.step()
                optimizer.zero_grad()
                state.step += 1
                if not overflows:
                    state.sums = {name: state.sums.get(name, 0) + value for name, value in values.items()}
                stopping = self.processes.total(torch.tensor(float(stop.is_set()), device=self.processes.device)).item()
                if stopping:
                    break
            if state.step % self.steps == 0:
                self._end_epoch(accelerator, epoch, start)
            self._save(LAST, optimizer, accelerator.scaler)
            if stopping:
                say(f"Stopped after step {state.step:,} of stage {stage}. Give the same command with --resume.")
                raise SystemExit(_SIGTERM_STATUS)
        accelerator.unwrap_model(objective, keep_fp32_wrapper=False)

    def _set_modes(self) -> None:
        """The backbone's batch norms keep their statistics, so no image depends on those in its process."""
        self.objective.train()
        for module in self.model.backbone.modules():
            frozen = self.progress.stage == 1 or isinstance(module, torch.nn.modules.batchnorm._BatchNorm)
            module.training = not frozen

    def _diverged(self, values: dict[str, float], epoch: int) -> KSPDError:
        terms = [name for name, value in values.items() if name != "loss" and not math.isfinite(value)]
        broken = [name for name, parameter in self.objective.named_parameters() if not parameter.isfinite().all()]
        cause = f"{broken[0]} has overflowed" if broken else f"the activations overflow in {self.feed.precision}"
        return KSPDError(
            f"The loss is not finite in epoch {epoch + 1} of stage {self.progress.stage} ({', '.join(terms)}): "
            f"{cause}, or a loss's options are too large. The last good checkpoint is kept. Start a new run "
            "with a lower train.lr and train.head_lr, or with train.precision=fp32."
        )

    @torch.no_grad()
    def _predict(self, views: Sequence[View]) -> list[Tensor]:
        if self.descriptors is None:

            def outputs(maps: list[Tensor]) -> list[Tensor]:
                logits, embeddings = self.model.from_maps(maps)
                return [embeddings, logits.argmax(1)]

            found = collect(self.feed.apply(outputs, views, "Validating"))
            for problem in found.problems:
                raise KSPDError(problem)
            return found.tensors
        features = [self.model.neck(descriptors) for descriptors in self._described(views)]
        predicted = [self.model.classify(part).argmax(1) for part in features]
        return [unit(torch.cat(features)).cpu(), torch.cat(predicted).cpu()]

    def _end_epoch(self, accelerator: Accelerator, epoch: int, start: float) -> None:
        state = self.progress
        self.objective.eval()
        row = {name: value / self.steps for name, value in state.sums.items()}
        # Without checkpoints there is no best epoch to keep, and only the last one's figures matter.
        last = state.step == self.epochs[state.stage] * self.steps
        row |= self._validate() if self.folder or last else {}
        for name in ("theta", "alpha"):
            if (value := getattr(self.model.global_pool, name, None)) is not None:
                row[name] = value.item()
        seconds = time.perf_counter() - start
        state.sums = {}
        state.history.append({"stage": state.stage, "epoch": epoch + 1, **row, "seconds": seconds})
        accelerator.log({name.replace("@", "_at_"): value for name, value in row.items()}, len(state.history))
        if self.folder:
            left = duration(seconds * (self.epochs[state.stage] - epoch - 1))
            place = f"Stage {state.stage}, epoch {epoch + 1}/{self.epochs[state.stage]}"
            say(f"{place}:  {_figures(row)}  ({left} left in this stage)")
        self._keep_if_best(row)

    def _refit(self) -> None:
        """Stage three. The backbone has moved away from the descriptors that the head was fitted to."""
        state, start = self.progress, time.perf_counter()
        self.objective.eval()
        self._fit_head()
        state.stage, state.step, row = 3, 0, self._validate()
        state.history.append({"stage": 3, "epoch": 1, **row, "seconds": time.perf_counter() - start})
        if self.folder:
            say(f"Stage 3, the head fitted again.  {_figures(row)}".strip())
        self._keep_if_best(row)
        self._save(LAST)

    def _validate(self) -> dict[str, float]:
        return {f"val {name}": value for name, value in self.validation(self._predict).items()}

    def _keep_if_best(self, row: dict[str, float]) -> None:
        score = self.processes.from_main(lambda: row.get("val score"))
        if score is not None and score >= (self.progress.best or 0):
            self.progress.best = score
            self._save(BEST)


def _figures(row: dict[str, float]) -> str:
    forms = {name: ".1%" if name.startswith("val ") else ".4g" for name in row if name != "val score"}
    return "  ".join(f"{name} {row[name]:{form}}" for name, form in forms.items())
