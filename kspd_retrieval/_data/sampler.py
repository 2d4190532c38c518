"""Class-balanced batches that depend on a seed alone."""

from collections.abc import Sequence

import numpy as np


def balanced_batches(targets: np.ndarray, batch_size: int, per_class: int, seed: Sequence[int]) -> np.ndarray:
    """One epoch as (steps, batch_size) indices. Every image is in it, and `steps` does not depend on the seed.

    Images come in groups of `per_class` from one class. A smaller class is a smaller group, so a class of
    one image serves as a negative. The last group of a larger class, and the last batch, are filled up.
    """
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(targets))
    if per_class > 1:
        by_class = shuffled[np.argsort(targets[shuffled], kind="stable")]
        groups, times = list[np.ndarray](), list[float]()
        for members in np.split(by_class, np.flatnonzero(np.diff(targets[by_class])) + 1):
            count = -(-len(members) // per_class)
            groups.extend(np.resize(members, (count, min(per_class, len(members)))))
            # Spread a class evenly over the epoch, so that its groups seldom share a batch.
            times.extend((np.arange(count) + rng.random(count)) / count)
        shuffled = np.concatenate([groups[i] for i in np.argsort(times)])
    return np.resize(shuffled, (-(-len(shuffled) // batch_size), batch_size))
