"""The training images, and the batches that each epoch makes of them.

Every batch, crop and random number is derived from the seed, the phase and the step. So a resumed
run needs no stored generator state, and the number of processes does not change the experiment.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._data import Sample, View, balanced_batches, classes_of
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
    """The images of a training split.

    Args:
        per_class: How many images of one class are placed together in a batch.

    Attributes:
        views: The plain view of every image, followed by the mirrored ones if the recipe flips.
        view_targets: The number of each view's class.
        steps: The number of steps in an epoch.
    """

    def __init__(self, samples: Sequence[Sample], recipe: Recipe, per_class: int) -> None:
        numbers = {name: number for number, name in enumerate(classes_of(samples))}
        self._paths = [sample.path for sample in samples]
        self._targets = np.array([numbers[sample.label or ""] for sample in samples])
        self._flips = recipe.data.flips
        self._settings = recipe.train
        self._per_class = per_class
        self.views = [View(path, flip) for flip in self._flips for path in self._paths]
        self.view_targets = np.tile(self._targets, len(self._flips))
        self.steps = len(balanced_batches(self._targets, recipe.train.batch_size, per_class, [0]))

    def __len__(self) -> int:
        return len(self._paths)

    def epoch(self, stage: int, epoch: int, crops: bool) -> list[TrainingBatch]:
        """The batches of one epoch of the phase numbered `stage`, with random crops if `crops`."""
        key = [self._settings.seed, stage, epoch]
        order = balanced_batches(self._targets, self._settings.batch_size, self._per_class, key)
        seeds = np.random.default_rng([*key, 1]).integers(2**31, size=order.shape)
        batches = []
        for images, image_seeds in zip(order, seeds.tolist(), strict=True):
            views = []
            for image, seed in zip(images.tolist(), image_seeds, strict=True):
                flip = self._flips[seed % len(self._flips)]
                views.append(View(self._paths[image], flip, seed if crops else None))
            targets = torch.from_numpy(self._targets[images])
            batches.append(TrainingBatch(views, targets, seed=image_seeds[0]))
        return batches
