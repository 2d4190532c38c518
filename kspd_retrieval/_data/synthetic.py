"""Draws synthetic views: a picture's object as a phone might see it, among the user's other objects."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from .._errors import KSPDError
from .._files import stamp_of
from .cutting import Cutout, cut_out, has_plain_background
from .sample import Sample
from .threads import in_background

Picture = Path | bytes
Random = np.random.Generator
ViewCount = int | Literal["auto"]

FEW_IMAGES = 3  # A class with more has real views of its own.
# The budget of a fit. It is a count, so that the model does not depend on the speed of the machine.
_MOST_VIEWS = 1536
_FEWEST_OF_A_CLASS, _MOST_OF_A_CLASS = 8, 24
MOST_CLASSES_VIEWED = _MOST_VIEWS // _FEWEST_OF_A_CLASS
_PROPS = 32
_SIDE, _KEPT = 448, MOST_CLASSES_VIEWED + _PROPS  # The size and the number of the cut-outs that are kept in memory.
_HARSH = 1.6  # The factor on every disturbance.
_BILINEAR = Image.Resampling.BILINEAR
_ASPECTS = (1, 1, 3 / 4, 4 / 3)
_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2


def is_catalogue(images: int, classes: int) -> bool:
    """Return whether a collection has only a few images of each class, on average."""
    return classes > 1 and images <= FEW_IMAGES * classes


def are_a_catalogue(samples: Sequence[Sample]) -> bool:
    return is_catalogue(len(samples), len({sample.label for sample in samples} - {None}))


@dataclass(frozen=True)
class Stage:
    """Keeps the cut-outs that views are made of. Its `props` are the pictures for the clutter, with their labels."""

    props: tuple[tuple[Picture, str | None], ...]

    @functools.cached_property
    def cutout(self) -> Callable[[Picture], Cutout]:
        return functools.lru_cache(_KEPT)(functools.partial(cut_out, side=_SIDE))

    def __reduce__(self) -> tuple[Any, ...]:
        return _stage_of_a_worker, (self.props,)

    def clutter(self, count: int, besides: str | None, rng: Random) -> list[Cutout]:
        others = [picture for picture, label in self.props if label != besides]
        found = []
        for i in rng.integers(len(others), size=count) if others else ():
            with suppress(KSPDError):  # The image is reported where it is embedded.
                found.append(self.cutout(others[i]))
        return found


@functools.lru_cache(1)
def _stage_of_a_worker(props: tuple[tuple[Picture, str | None], ...]) -> Stage:
    """Every batch is unpickled afresh, and would otherwise decode all its clutter again."""
    return Stage(props)


@dataclass(frozen=True)
class Synthetic:
    """One view of `picture`. A harsh one is for testing, and differs more from the picture than those of a fit."""

    picture: Picture
    label: str | None
    stage: Stage
    seed: int
    is_harsh: bool = False

    def draw(self, side: int) -> Image.Image:
        """Return it with a longer side of `side` pixels."""
        rng = np.random.default_rng([self.seed, self.is_harsh])
        severity = _HARSH if self.is_harsh else 1.0
        subject = self.stage.cutout(self.picture)
        # A picture with no plain background is a scene, or else a scan that is all object.
        is_object = subject.is_cut or rng.random() < 0.3
        aspect = rng.choice(_ASPECTS) if is_object else np.clip(subject.tight.width / subject.tight.height, 1 / 3, 3)
        size = round(side * min(1, aspect)), round(side * min(1, 1 / aspect))
        canvas = _backdrop(size, self.stage.clutter(int(rng.integers(1, 14)), self.label, rng), rng)
        image = subject.tight if rng.random() < 0.5 else subject.filled
        _cover(canvas, _place(canvas, image, is_object, severity, rng), severity, rng)
        return _photograph(canvas, severity, rng)


@functools.lru_cache(4 * MOST_CLASSES_VIEWED)
def _is_of_a_studio(picture: Path, stamp: str | None) -> bool:
    """`stamp` is only the cache's key."""
    return has_plain_background(picture)


def views_to_fit(samples: Sequence[Sample], each: ViewCount = "auto") -> list[tuple[int, Synthetic]]:
    """Return `each` views for every class of few images. A view comes with the position of the sample that it shows."""
    sizes, members = Counter(sample.label for sample in samples), defaultdict(list)
    order = np.random.default_rng(0).permutation(len(samples)).tolist()
    for position in order:
        if sizes[label := samples[position].label] <= FEW_IMAGES:
            members[label].append(position)
    classes = list(members.values())
    if each == "auto":
        if len(classes) > MOST_CLASSES_VIEWED:
            classes.sort(key=len)
        if not are_a_catalogue(samples):  # Photographs have real variation, from which views of photographs distract.
            tried = classes[: 4 * MOST_CLASSES_VIEWED]
            paths = [samples[positions[0]].path for positions in tried]
            classes = list(compress(tried, in_background(lambda path: _is_of_a_studio(path, stamp_of(path)), paths)))
        classes = classes[:MOST_CLASSES_VIEWED]
        # Among classes of many photographs, more views would outweigh those.
        most = _MOST_OF_A_CLASS if are_a_catalogue(samples) else _FEWEST_OF_A_CLASS
        each = min(most, _MOST_VIEWS // max(1, len(classes)))
    stage = Stage(tuple((samples[i].path, samples[i].label) for i in order[:_PROPS]))
    shown = [positions[turn % len(positions)] for positions in classes for turn in range(each)]
    return [(i, Synthetic(samples[i].path, samples[i].label, stage, seed)) for seed, i in enumerate(shown)]


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    return image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)), _BILINEAR)


def _colour(rng: Random) -> tuple[int, ...]:
    return tuple((rng.uniform(30, 220) * rng.uniform(0.7, 1.15, 3)).astype(int).tolist())


def _backdrop(size: tuple[int, int], clutter: Sequence[Cutout], rng: Random) -> Image.Image:
    """A surface of some colour, a detail of one picture on it, and the others strewn over that."""
    canvas = Image.fromarray(np.array([[_colour(rng) for _ in range(2)] for _ in range(2)], np.uint8))
    canvas = canvas.resize(size, _BILINEAR)
    if not clutter or rng.random() < 0.2:
        return canvas
    first, *others = clutter
    detail = ImageOps.fit(first.filled, size, _BILINEAR, 0.3 * rng.random(), (rng.random(), rng.random()))
    canvas.paste(detail, mask=detail)
    for each in others:
        prop = _scaled(each.filled, rng.uniform(0.25, 0.7) * max(size) / max(each.filled.size))
        prop = prop.rotate(rng.normal(0, 15), expand=True)
        canvas.paste(prop, (rng.random(2) * size - np.divide(prop.size, 2)).astype(int).tolist(), prop)
    return ImageEnhance.Brightness(canvas).enhance(rng.uniform(0.5, 1))


def _place(canvas: Image.Image, image: Image.Image, is_object: bool, severity: float, rng: Random) -> np.ndarray:
    """Paste the object, turned in space and seen from nearby. Return its corners on the canvas, (4, 2)."""
    import cv2
    from scipy.spatial.transform import Rotation

    if is_object:
        scale = rng.uniform(0.7, 1.15) * min(canvas.size) / max(image.size)
    else:
        image = ImageOps.mirror(image) if rng.random() < 0.5 else image
        scale = rng.uniform(0.75, 1.4) * max(canvas.size) / max(image.size)
    is_lying = is_object and rng.random() < 0.25
    roll = rng.uniform(-135, 135) if is_lying else rng.normal(0, 12 * severity)
    yaw, pitch = (rng.uniform(-1, 1, 2) * (35, 30) * severity).clip(-65, 65)
    image = _scaled(image, scale)

    turned = Rotation.from_euler("yxz", [yaw, pitch, roll], degrees=True).apply(np.c_[_CORNERS * image.size, [0] * 4])
    distance = rng.uniform(1.3, 3) * max(image.size)
    centre = (0.5 + rng.normal(0, 0.045 * severity, 2)) * canvas.size
    corners = turned[:, :2] * distance / (distance + turned[:, 2:]) + centre
    homography = cv2.getPerspectiveTransform(*np.array([corners, (_CORNERS + 0.5) * image.size], np.float32))
    warped = image.transform(canvas.size, Image.Transform.PERSPECTIVE, homography.ravel()[:8].tolist(), _BILINEAR)
    canvas.paste(warped, mask=warped)
    return corners


def _cover(canvas: Image.Image, corners: np.ndarray, severity: float, rng: Random) -> None:
    """Hide some of the object's edge, as fingers or a price tag do."""
    draw, colour = ImageDraw.Draw(canvas), _colour(rng)
    edge, shorter = rng.integers(4), np.linalg.norm(corners - np.roll(corners, 1, 0), axis=1).min()
    for _ in range(rng.integers(4)):
        start = corners[edge] + rng.random() * (corners[edge - 1] - corners[edge])
        end = start + rng.uniform(0.2, 0.55) * severity * (corners.mean(0) - start)
        width = rng.uniform(0.08, 0.2) * shorter
        draw.line([*(2 * start - end), *end], colour, round(2 * width))
        draw.ellipse([*(end - width), *(end + width)], colour)


def _photograph(canvas: Image.Image, severity: float, rng: Random) -> Image.Image:
    """Light it unevenly and in some colour, with glare, and see it through a poor lens."""
    import cv2

    gains = np.exp(severity * (rng.uniform(-0.5, 0.05) + rng.normal(0, 0.1, (3, 3, 1))))
    gains = gains * np.exp(severity * (rng.normal(0, 0.12) * np.array([1, 0, -1]) + rng.normal(0, 0.03, 3)))
    glare = rng.uniform(0, 25 * severity) + 160 * severity * rng.random((5, 5, 1)) ** 24
    blurred = canvas.filter(ImageFilter.GaussianBlur(severity * rng.random() ** 2 * max(canvas.size) / 250))

    def spread(grid: np.ndarray) -> np.ndarray:
        return cv2.resize(grid.astype(np.float32), canvas.size).reshape(canvas.height, canvas.width, -1)

    pixels = np.asarray(blurred) * spread(gains) + spread(glare)
    pixels += rng.uniform(0, 3 * severity) * rng.standard_normal((*pixels.shape[:2], 1), np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
