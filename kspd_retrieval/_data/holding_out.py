"""Holds images out, always by whole scenes: once for validation, or fold by fold for cross-validation."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from .protocols import Splits
from .sample import Sample
from .scenes import scene_numbers


def _scenes_by_class(classes: Sequence[object], scenes: np.ndarray) -> list[list[list[int]]]:
    """Return each class's scenes, as lists of positions. A scene of several classes goes to its first."""
    members = defaultdict(list)
    for position, scene in enumerate(scenes.tolist()):
        members[scene].append(position)
    by_class = defaultdict(list)
    for positions in members.values():
        by_class[classes[positions[0]]].append(positions)
    return list(by_class.values())


def _held_classes(labels: list[str | None], fraction: float, rng: random.Random) -> set[int]:
    classes = list(dict.fromkeys(labels))
    count = min(max(2, round(fraction * len(classes))), len(classes) - 2)
    held = set(rng.sample(classes, count)) if count >= 2 else set()  # One class alone cannot be confused with any.
    return {position for position, label in enumerate(labels) if label in held}


def _held_scenes(samples: Sequence[Sample], fraction: float, rng: random.Random) -> set[int]:
    labels = [sample.label for sample in samples]
    by_class = _scenes_by_class(labels, scene_numbers(samples))
    left, held = Counter(labels), set[int]()

    def hold(scene: list[int]) -> None:
        taken = Counter(labels[position] for position in scene)
        if all(left[label] - count >= 2 for label, count in taken.items()):
            left.subtract(taken)
            held.update(scene)

    for scenes in by_class:
        # The share is rounded up or down at random, so that small classes contribute too.
        share = int(fraction * len(scenes) + rng.random())
        spare = len(scenes) - (1 if any(len(scene) > 1 for scene in scenes) else 2)
        for scene in rng.sample(scenes, max(0, min(share, spare))):
            hold(scene)
    # Among a few large scenes, the rounding may take none.
    for scene in sorted((scene for scenes in by_class for scene in scenes if len(scene) > 1), key=len):
        if not held:
            hold(scene)
    return held


def hold_out(splits: Splits, protocol: str, fraction: float, seed: int) -> Splits:
    """Move a random `fraction` of the training images to validation, unless it has some already.

    Under `seen`, each class contributes that fraction of its scenes, but keeps at least two images.
    Under `unseen`, that fraction of the classes moves whole: at least two, and at least two stay.
    """
    if splits.val or not fraction:
        return splits
    rng, samples = random.Random(seed), splits.train
    if protocol == "unseen":
        held = _held_classes([sample.label for sample in samples], fraction, rng)
    else:
        held = _held_scenes(samples, fraction, rng)
    return Splits(
        train=[sample for position, sample in enumerate(samples) if position not in held],
        val=[sample for position, sample in enumerate(samples) if position in held],
        test=splits.test,
    )


def deal_folds(classes: np.ndarray, scenes: np.ndarray, count: int) -> np.ndarray:
    """Deal whole scenes to `count` folds, each class's as evenly as they allow, and return each image's fold.

    A scene that is all of its class gets -1, since nothing would be left to recognise it by.
    """
    rng = np.random.default_rng(0)
    folds, totals = np.full(len(classes), -1), np.zeros(count, int)
    class_sizes = np.bincount(classes)
    for of_class in _scenes_by_class(classes.tolist(), scenes):
        in_class = np.zeros(count, int)
        for scene in sorted((of_class[i] for i in rng.permutation(len(of_class))), key=len, reverse=True):
            present, sizes = np.unique(classes[scene], return_counts=True)
            if (sizes < class_sizes[present]).any():
                fold = np.lexsort((totals, in_class))[0]
                folds[scene] = fold
                in_class[fold] += len(scene)
                totals[fold] += len(scene)
    return folds
