"""The training images, and the batches that each epoch makes of them.

Every batch, crop and random number is derived from the seed, the phase and the step. So a resumed
run needs no stored generator state, and the number of processes does not change the experiment.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._data import Sample, View, balanced_batches, classes_of, views_of
from .recipe import Recipe


@dataclass(frozen=True)
class TrainingBatch:
    """One step's batch, for all processes together.

    Attributes:
        views: The images, each with its flip and crop.
        targets: Their class numbers, of shape (batch,).
        seed: The seed for the step's other random numbers, such as dropout.
    """

    views: list[View]
    targets: Tensor
    seed: int


class Examples:
    """The images of a training split, and their synthetic views.

    Args:
        per_class: How many images of one class are placed together in a batch.

    Attributes:
        views: What `views_of` returns for the recipe.
        view_targets: The number of each view's class.
        steps: The number of steps in an epoch.
    """

    def __init__(self, samples: Sequence[Sample], recipe: Recipe, per_class: int) -> None:
        numbers = {name: number for number, name in enumerate(classes_of(samples))}
        self._flips, self._count = recipe.data.flips, len(samples)
        self.views, owners = views_of(samples, self._flips, recipe.data.views)
        self.view_targets = np.array([numbers[sample.label or ""] for sample in samples])[owners]
        in_epoch = [i for i, view in enumerate(self.views) if not view.flip]
        self._sources, self._targets = [self.views[i].source for i in in_epoch], self.view_targets[in_epoch]
        self._settings = recipe.train
        self._per_class = per_class
        self.steps = len(balanced_batches(self._targets, recipe.train.batch_size, per_class, [0]))

    def __len__(self) -> int:
        return len(self._sources)

    def epoch(self, stage: int, epoch: int, crops: bool) -> list[TrainingBatch]:
        """The batches of one epoch of the phase numbered `stage`, with random crops if `crops`."""
        key = [self._settings.seed, stage, epoch]
        order = balanced_batches(self._targets, self._settings.batch_size, self._per_class, key)
        seeds = np.random.default_rng([*key, 1]).integers(2**31, size=order.shape)
        batches = []
        for images, image_seeds in zip(order, seeds.tolist(), strict=True):
            views = []
            for image, seed in zip(images.tolist(), image_seeds, strict=True):
                if image < self._count:
                    flip = self._flips[seed % len(self._flips)]
                    views.append(View(self._sources[image], flip, seed if crops else None))
                else:  # A synthetic view is random already.
                    views.append(View(self._sources[image]))
            targets = torch.from_numpy(self._targets[images])
            batches.append(TrainingBatch(views, targets, seed=image_seeds[0]))
        return batches
