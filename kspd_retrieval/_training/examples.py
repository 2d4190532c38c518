"""The training images, and their batches.

Every batch, crop and random number follows from the seed, the stage and the step. So a resumed run needs no
generator's state, and the number of processes does not change the experiment.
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
    """A step's views on all processes together, the numbers of their classes, and the seed of its random numbers."""

    views: list[View]
    targets: Tensor
    seed: int


class Examples:
    """The images of a training split.

    Args:
        per_class: How many images of one class come together in a batch.

    Attributes:
        views, view_targets: The centre of each image, then any mirrored ones, with the numbers of their classes.
        steps: In an epoch.
    """

    def __init__(self, samples: Sequence[Sample], recipe: Recipe, per_class: int) -> None:
        numbers = {name: number for number, name in enumerate(classes_of(samples))}
        self._paths = [sample.path for sample in samples]
        self._targets = np.array([numbers[sample.label or ""] for sample in samples])
        self._flips, self._settings, self._per_class = recipe.data.flips, recipe.train, per_class
        self.views = [View(path, flip) for flip in self._flips for path in self._paths]
        self.view_targets = np.tile(self._targets, len(self._flips))
        self.steps = len(balanced_batches(self._targets, recipe.train.batch_size, per_class, [0]))

    def __len__(self) -> int:
        return len(self._paths)

    def epoch(self, stage: int, epoch: int, crops: bool) -> list[TrainingBatch]:
        key = [self._settings.seed, stage, epoch]
        order = balanced_batches(self._targets, self._settings.batch_size, self._per_class, key)
        seeds = np.random.default_rng([*key, 1]).integers(2**31, size=order.shape)
        batches = []
        for images, their_seeds in zip(order, seeds.tolist(), strict=True):
            views = [
                View(self._paths[image], self._flips[seed % len(self._flips)], seed if crops else None)
                for image, seed in zip(images.tolist(), their_seeds, strict=True)
            ]
            batches.append(TrainingBatch(views, torch.from_numpy(self._targets[images]), their_seeds[0]))
        return batches
