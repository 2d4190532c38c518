"""Groups images into scenes. A scene's images are too alike for one to test what was learned from another.

A table's column, the time in EXIF, exact copies and the boxes of one photograph state scenes. Where nothing does,
`looks.py` judges by the pixels.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Self

import numpy as np

from .._console import progress
from .._distributed import Processes
from .._files import file_of
from .doubts import copies_among
from .images import when_taken
from .looks import judge_classes, look_of, repeats_a_burst
from .sample import Sample, as_scene
from .tables.names import SCENE, in_first_group
from .threads import in_background

_PAUSE = 30 * 60  # After this many seconds without a photograph of a class, its next one begins a new scene.
_MOST_QUERIES_DECODED = 8192
_MANY_REPEATS = 1 / 3  # Fewer of the new images can look like the old ones' bursts by chance.

_REASONS = {
    "column": "the table's column",
    "time": "the time in EXIF",
    "boxes": "boxes of one photograph",
    "copies": "exact copies",
    "near copies": "near copies",
    "looks": "similar backgrounds",
}


@dataclass(frozen=True)
class Scenes:
    """The scenes of a list of images.

    Attributes:
        numbers: Each image's scene, (images,).
        joined_by: For each reason that applies, how many images it joins to another.
        one_place: How many classes seem to have been photographed in one place only.
    """

    numbers: np.ndarray
    joined_by: dict[str, int] = field(default_factory=dict)
    one_place: int = 0

    @classmethod
    def linked(cls, count: int, pairs: dict[str, Iterable[Sequence[int]]], one_place: int = 0) -> Self:
        """Join the images that a chain of pairs connects."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        arrays = {reason: np.array(list(found), int).reshape(-1, 2) for reason, found in pairs.items()}
        arrays = {reason: array[array[:, 0] != array[:, 1]] for reason, array in arrays.items()}
        first, second = np.concatenate(list(arrays.values())).T
        _, numbers = connected_components(coo_array((np.ones(len(first)), (first, second)), (count, count)), False)
        return cls(
            numbers, {reason: len(np.unique(array)) for reason, array in arrays.items() if len(array)}, one_place
        )

    @property
    def count(self) -> int:
        return len(np.unique(self.numbers))


def describe_scenes(count: int, joined_by: Mapping[str, int]) -> str:
    """Say what was found, as in "20, by the time in EXIF (96 images)"."""
    if not joined_by:
        return "no bursts, so each image is a scene of its own"
    reasons = ", ".join(f"{_REASONS[reason]} ({images:,} images)" for reason, images in joined_by.items())
    return f"{count:,}, by {reasons}"


def in_scenes(samples: Sequence[Sample], numbers: Sequence[int] | None) -> list[Sample]:
    """Give the samples these scenes, or none. An image that is alone has none, and a name from DATA is kept."""
    if numbers is None:
        return [replace(sample, scene=None) for sample in samples]
    sizes = Counter(numbers)
    names = {number: sample.scene for sample, number in zip(samples, numbers, strict=True) if sample.scene}
    return [
        replace(sample, scene=names.get(number, f"\0{number}" if sizes[number] > 1 else None))
        for sample, number in zip(samples, numbers, strict=True)
    ]


def numbered(values: Iterable[Hashable]) -> np.ndarray:
    """Replace equal values by equal numbers, counting from 0."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], int)


def scene_numbers(samples: Iterable[Sample]) -> np.ndarray:
    return numbered(sample.scene or sample.path for sample in samples)


def _sharing(keys: Iterable[Hashable]) -> Iterator[tuple[int, int]]:
    """Pair each position with the first that has its key. None is no key."""
    first: dict[Hashable, int] = {}
    return ((i, first.setdefault(key, i)) for i, key in enumerate(keys) if key is not None)


def _stated(samples: Sequence[Sample]) -> tuple[dict[str, Iterable[Sequence[int]]], np.ndarray]:
    """Return the pairs that DATA and the files state, and for which images that settles the scene."""
    files = [file_of(sample.path) for sample in samples]
    unnamed = list(dict.fromkeys(file for file, sample in zip(files, samples, strict=True) if not sample.scene))
    times = dict(zip(unnamed, progress(in_background(when_taken, unnamed), "Dating", len(unnamed)), strict=True))
    shots = defaultdict(list)
    for i, sample in enumerate(samples):
        if not sample.scene and (taken := times[files[i]]):
            shots[sample.label, taken.camera].append((taken.seconds, i))
    in_turn = [pair for series in shots.values() for pair in pairwise(sorted(series))]

    position_of = {sample.path: i for i, sample in enumerate(samples)}
    copies = copies_among(samples, samples)
    pairs: dict[str, Iterable[Sequence[int]]] = {
        "column": _sharing(sample.scene for sample in samples),
        "time": [(i, j) for (earlier, i), (later, j) in in_turn if later - earlier <= _PAUSE],
        "boxes": _sharing(files),
        "copies": [(position_of[copy], position_of[original]) for copy, original in copies.items()],
    }
    uses = Counter(files)
    is_settled = [
        bool(sample.scene or times[file]) or uses[file] > 1 for sample, file in zip(samples, files, strict=True)
    ]
    return pairs, np.array(is_settled, bool)


def stated_scenes(samples: Sequence[Sample]) -> Scenes:
    """Return the scenes that DATA and the files state. No image is decoded."""
    return Scenes.linked(len(samples), _stated(samples)[0])


def find_scenes(samples: Sequence[Sample], processes: Processes | None = None) -> Scenes:
    """Return the scenes of labelled images. Several processes share the decoding, and must all call this."""
    processes = processes or Processes.single("cpu")
    pairs, is_settled = _stated(samples)
    open_classes = {sample.label for sample, settled in zip(samples, is_settled, strict=True) if not settled}
    own = [i for i, sample in enumerate(samples) if sample.label in open_classes][processes.rank :: processes.count]
    decoded = progress(in_background(look_of, [samples[i].path for i in own]), "Finding scenes", len(own))
    looks = dict(processes.gather_lists([(i, look) for i, look in zip(own, decoded, strict=True) if look]))
    if not looks:
        return Scenes.linked(len(samples), pairs)

    read = np.array(sorted(looks))
    classes = list(judge_classes([looks[i] for i in read], numbered(samples[i].label for i in read)))
    bursts = read[np.concatenate([each.bursts for each in classes])]
    bursts = bursts[~is_settled[bursts[:, 0]]]
    pairs["near copies"] = read[np.concatenate([each.near_copies for each in classes])].tolist()
    pairs["looks"] = bursts.tolist()
    return Scenes.linked(len(samples), pairs, sum(each.is_one_place for each in classes))


def scenes_of_queries(samples: Sequence[Sample]) -> Scenes:
    """Return scenes for a figure's interval. Of many images, each class counts as one, which errs on the wide side."""
    if len(samples) > _MOST_QUERIES_DECODED:
        return Scenes(numbered(sample.label for sample in samples))
    return find_scenes(samples)


def scene_in(meta: Mapping[str, str]) -> str | None:
    """Return the scene that an image's columns name."""
    return next((as_scene(meta[name]) for name in in_first_group(list(meta), SCENE)), None)


def share_scenes(new: Sequence[Sample], old: Sequence[Sample]) -> np.ndarray:
    """Return for each new image whether it seems to be from a scene of the old ones."""
    if not (new and old):
        return np.zeros(len(new), bool)
    numbers = stated_scenes([*new, *old]).numbers
    shares = np.isin(numbers[: len(new)], numbers[len(new) :])
    looks = list(progress(in_background(look_of, [each.path for each in (*new, *old)]), "Finding scenes", len(numbers)))
    classes = numbered(sample.label for sample in (*new, *old))
    read = np.flatnonzero([look is not None for look in looks])
    news, olds = read[read < len(new)], read[read >= len(new)]
    if len(news) and len(olds):
        new_looks, old_looks = (list(filter(None, part)) for part in (looks[: len(new)], looks[len(new) :]))
        repeats = repeats_a_burst(new_looks, classes[news], old_looks, classes[olds])
        standard_error = (_MANY_REPEATS * (1 - _MANY_REPEATS) / len(repeats)) ** 0.5
        shares[news] |= repeats & (repeats.mean() > _MANY_REPEATS + standard_error)
    return shares
