"""Cuts an object out of its plain or transparent background."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from .._errors import KSPDError
from .images import ALPHA, ImageSource, read_image

_TOLERANCE = 10  # The levels by which a plain background may vary. JPEG's ringing takes most of them.
_PLAIN_BORDER = 0.45  # A pack shot may touch two edges of its picture, and cover most of them.
_SPECK = 0.02  # Of the largest part's area. Smaller parts are dust.
_LEAST_AREA = 0.02
_SIDE_TO_JUDGE = 256


class Cutout(NamedTuple):
    """An object in RGBA, trimmed to its box. If it `is_cut`, that is `box` in the picture, and otherwise all of it.

    Attributes:
        filled: The same with its convex hull opaque. White print on a white background can be told from a gap by
            nobody, so both are used.
        box: Left, top, right and bottom, as fractions of the picture's sides.
    """

    tight: Image.Image
    filled: Image.Image
    box: tuple[float, float, float, float]
    is_cut: bool


def _foreground(picture: Image.Image) -> np.ndarray | None:
    """Return what is left when the border's colour is flooded away, or None if the border is not plain."""
    from scipy import ndimage

    pixels = np.asarray(picture).astype(np.int16)
    is_border = np.ones(pixels.shape[:2], bool)
    is_border[1:-1, 1:-1] = False
    colour = np.median(pixels[[0, 0, -1, -1], [0, -1, 0, -1]], 0)
    is_plain = (np.abs(pixels - colour) <= _TOLERANCE).all(2)
    if is_plain[is_border].mean() < _PLAIN_BORDER:
        return None
    regions, _ = ndimage.label(is_plain)
    parts, count = ndimage.label(~np.isin(regions, regions[is_border & is_plain]))
    if not count:
        return None
    areas = np.bincount(parts.ravel())
    areas[0] = 0
    return (areas > _SPECK * areas.max())[parts]


def _hull(mask: np.ndarray) -> Image.Image:
    from scipy.spatial import ConvexHull

    rows = np.flatnonzero(mask.any(1))
    first, last = mask[rows].argmax(1), mask.shape[1] - 1 - mask[rows, ::-1].argmax(1)
    ends = np.column_stack([np.r_[first, last], np.r_[rows, rows]])
    hull = Image.new("L", mask.shape[::-1])
    ImageDraw.Draw(hull).polygon(ends[ConvexHull(ends, qhull_options="QJ").vertices].ravel().tolist(), 255)
    return hull


def cut_out(source: ImageSource, side: int) -> Cutout:
    """Read a picture, shrink it to at most `side` pixels, and cut its object out if that can be done."""
    picture = read_image(source, min_side=side)
    alpha = picture.info.get(ALPHA)
    is_transparent = alpha is not None and alpha.size == picture.size and alpha.getextrema()[0] < 128
    picture.thumbnail((side, side))
    mask = np.asarray(alpha.resize(picture.size)) > 127 if alpha and is_transparent else _foreground(picture)

    whole = picture.convert("RGBA")
    if mask is None or mask.mean() < _LEAST_AREA or mask.any(1).sum() < 2:
        return Cutout(whole, whole, (0, 0, 1, 1), is_cut=False)
    tight, filled, opaque = whole, whole.copy(), Image.fromarray(mask).convert("L")
    tight.putalpha(opaque)
    filled.putalpha(opaque if is_transparent else _hull(mask))
    box = opaque.getbbox() or (0, 0, *picture.size)
    left, top, right, bottom = np.divide(box, picture.size * 2).tolist()
    return Cutout(tight.crop(box), filled.crop(box), (left, top, right, bottom), is_cut=True)


def has_plain_background(source: ImageSource) -> bool:
    """Return whether it is a studio picture. One that cannot be read is not."""
    try:
        return cut_out(source, _SIDE_TO_JUDGE).is_cut
    except KSPDError:
        return False
