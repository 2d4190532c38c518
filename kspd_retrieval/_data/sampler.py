"""Draws class-balanced batches, whose order depends only on a seed."""

import math
from collections.abc import Sequence

import numpy as np


def balanced_batches(
    targets: np.ndarray,
    batch_size: int,
    per_class: int,
    seed: Sequence[int],
) -> np.ndarray:
    """Return one epoch as indices into `targets`, of shape (steps, batch_size).

    Every image is in the epoch, and `steps` does not depend on the seed. The last batch is filled
    up with repeated images.

    Args:
        targets: Each image's class number, of shape (images,).
        per_class: Images come in groups of this many from one class. The last group of a class is
            filled up with repeats. A class with fewer images forms one smaller group instead, so
            a class of one image serves only as a negative.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(targets))
    if per_class > 1:
        by_class = order[np.argsort(targets[order], kind="stable")]
        class_starts = np.flatnonzero(np.diff(targets[by_class])) + 1
        groups: list[np.ndarray] = []
        times: list[float] = []  # When each group comes in the epoch, from 0 to 1.
        for members in np.split(by_class, class_starts):
            group_count = math.ceil(len(members) / per_class)
            group_size = min(per_class, len(members))
            groups.extend(np.resize(members, (group_count, group_size)))
            # Spread a class evenly over the epoch, so that its groups seldom share a batch.
            times.extend((np.arange(group_count) + rng.random(group_count)) / group_count)
        order = np.concatenate([groups[i] for i in np.argsort(times)])
    steps = math.ceil(len(order) / batch_size)
    return np.resize(order, (steps, batch_size))
