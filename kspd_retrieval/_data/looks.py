"""Finds bursts and near copies from pixels, with no model. docs/mathematics.md has the rule, under "Scenes".

An image's look is the colours of its border, which is mostly background.
"""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .._errors import KSPDError
from .._files import stamp_of
from .images import read_image

_SIDE, _BORDER = 64, 12
_BRIGHTNESS_BINS, _CHROMA_BINS = 4, 12
_NEAR_COPY_CORRELATION = 0.99
_NEAR_COPY_LEVELS = 8  # The most by which the mean colours of near copies differ, out of 255.
_MOST_OF_A_CLASS = 2048  # A larger class is judged in runs of this many files.
_MOST_OTHERS = 4096


class Look(NamedTuple):
    """`border` is the square root of a histogram, `outline` a grey picture of 16 px, and `colour` the mean RGB."""

    border: np.ndarray
    outline: np.ndarray
    colour: np.ndarray


class ClassLooks(NamedTuple):
    """What the looks say of one class. The pairs are positions of images, (pairs, 2).

    Attributes:
        is_one_place: Whether even its different bursts look more like each other than like any other class.
    """

    near_copies: np.ndarray
    bursts: np.ndarray
    is_one_place: bool


def look_of(path: Path) -> Look | None:
    """Return an image's look, or None if it cannot be read."""
    return _look_of(path, stamp_of(path))


@functools.lru_cache(2**13)  # An index asks for the same images each time that it calibrates itself.
def _look_of(path: Path, stamp: str | None) -> Look | None:
    try:
        small = read_image(path, min_side=_SIDE).resize((_SIDE, _SIDE), Image.Resampling.BOX)
    except KSPDError:
        return None
    pixels = np.asarray(small, np.float32)
    is_border = np.ones((_SIDE, _SIDE), bool)
    is_border[_BORDER:-_BORDER, _BORDER:-_BORDER] = False
    border = pixels[is_border]

    # Ratios to green do not change with the exposure. The offset keeps dark pixels from being all noise.
    chroma = np.tanh(2.5 * np.log((border[:, ::2] + 16) / (border[:, 1:2] + 16)))
    bins = (_BRIGHTNESS_BINS, _CHROMA_BINS, _CHROMA_BINS)
    counts, _ = np.histogramdd(np.column_stack([border.mean(1), chroma]), bins, [(0, 256), (-1, 1), (-1, 1)])
    histogram = (255 * np.sqrt(counts.ravel() / len(border))).round().astype(np.uint8)
    return Look(histogram, np.asarray(small.convert("L").reduce(4)).ravel(), pixels.mean((0, 1)))


def _centred(rows: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the rows minus `centre`, at unit length."""
    centred = rows.astype(np.float32) - centre.astype(np.float32)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-6)


def _are_near_copies(looks: Sequence[Look]) -> np.ndarray:
    from scipy.spatial.distance import cdist

    outlines, colours = np.stack([look.outline for look in looks]), np.stack([look.colour for look in looks])
    outlines = _centred(outlines, outlines.mean(1, keepdims=True))
    has_same_colour = cdist(colours, colours, "chebyshev") <= _NEAR_COPY_LEVELS
    return (outlines @ outlines.T >= _NEAR_COPY_CORRELATION) & has_same_colour | np.eye(len(looks), dtype=bool)


def _clusters(borders: np.ndarray) -> np.ndarray:
    """Number the groups whose images are more alike than their class is on average."""
    from scipy.cluster.hierarchy import fcluster, linkage

    centred = _centred(borders, borders.mean(0))
    distances = (1 - centred @ centred.T)[np.triu_indices(len(borders), 1)].clip(0)
    return fcluster(linkage(distances.astype(float), "average"), 1 - 1e-6, "distance")


def _beats_chance(to_class: np.ndarray, to_others: np.ndarray, is_ignored: np.ndarray) -> bool:
    """Return whether the images' nearest looks are in their own class, over halfway from chance to always."""
    is_own = to_class.max(1, where=~is_ignored, initial=-1) > to_others.max(1)
    candidates = (~is_ignored).sum(1)
    chance = np.mean(candidates / (candidates + to_others.shape[1]))
    return bool(is_own.mean() > (1 + chance) / 2)


def judge_classes(looks: Sequence[Look], classes: np.ndarray) -> Iterator[ClassLooks]:
    """Find each class's near copies, and its bursts if it has any. `classes` has a number for each look."""
    borders = np.stack([look.border for look in looks])
    centre = borders.mean(0)
    sampled = np.random.default_rng(0).permutation(len(looks))[:_MOST_OTHERS]
    sample = _centred(borders[sampled], centre)

    order = np.argsort(classes, kind="stable")
    for whole in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        is_other = classes[sampled] != classes[whole[0]]
        for members in np.array_split(whole, -(-len(whole) // _MOST_OF_A_CLASS)):
            are_copies = _are_near_copies([looks[i] for i in members])
            near_copies = np.column_stack([members, members[are_copies.argmax(1)]])
            own = _centred(borders[members], centre)
            to_class, to_others = own @ own.T, (own @ sample.T)[:, is_other]
            # Without bursts, clusters would be poses and colours, and holding those out is far too hard.
            if not (len(members) > 1 and is_other.any() and _beats_chance(to_class, to_others, are_copies)):
                yield ClassLooks(near_copies, np.empty((0, 2), int), False)
                continue
            clusters = _clusters(borders[members])
            are_together = clusters[:, None] == clusters
            bursts = np.column_stack([members, members[are_together.argmax(1)]])
            yield ClassLooks(near_copies, bursts, _beats_chance(to_class, to_others, are_together | are_copies))


def repeats_a_burst(
    new: Sequence[Look], new_classes: np.ndarray, old: Sequence[Look], old_classes: np.ndarray
) -> np.ndarray:
    """Return for each new image whether it lies as close to an old one of its class as the shots of a burst do."""
    old_borders = np.stack([look.border for look in old])
    centre = old_borders.mean(0)
    olds, news = _centred(old_borders, centre), _centred(np.stack([look.border for look in new]), centre)
    repeats = np.zeros(len(new), bool)
    for judged in judge_classes(old, old_classes):
        if len(judged.bursts) and not judged.is_one_place:
            members = judged.bursts[:, 0]
            among_old = (olds[members] @ olds[members].T - 2 * np.eye(len(members))).max(1)
            asked = new_classes == old_classes[members[0]]
            repeats[asked] |= (news[asked] @ olds[members].T).max(1) >= np.quantile(among_old, 0.25)
    return repeats
