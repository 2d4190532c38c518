"""Encoding thumbnails and heat maps as data URIs, so that a page needs no other file."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from .._data import ImageSource, read_image, read_in_frame, thumbnail
from .._errors import KSPDError
from .._index import Sighting
from .._search import Explanation

_THUMBNAIL_SIDE = 256
# An explanation shows two square panels side by side.
_PANEL_SIDE = 288
_PANEL_GAP = 4
_MIN_BRIGHTNESS = 0.25
_MARK_COLOUR = "#ffe14d"
_OUTLINE_COLOUR = "#00d26a"
_SIGHTED_SIDE = 448
_MOST_LINES = 16


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=82)
    return buffer.getvalue()


def _jpeg_uri(image: Image.Image) -> str:
    return data_uri(as_jpeg(image), "jpeg")


def _enlarged(heat: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """The heat map, resized to the height and width of `pixels`."""
    height, width = pixels.shape[:2]
    resized = Image.fromarray(heat).resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(resized).clip(0, 1)


def _lit(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """`pixels` (H, W, 3), dimmed where `heat` (H, W) is low."""
    brightness = _MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * np.sqrt(heat[..., None])
    return Image.fromarray((pixels * brightness).astype(np.uint8))


def lit_uri(pixels: np.ndarray, heat: np.ndarray) -> str:
    """The image `pixels` (H, W, 3), dimmed where `heat` (h, w), from 0 to 1, is low.

    The region with a heat above 0.5 is also outlined, since brightness shows badly on dark objects.
    """
    heat = _enlarged(heat, pixels)
    picture = _lit(pixels, heat)
    hot_region = Image.fromarray(heat > 0.5).convert("L")
    outline = hot_region.filter(ImageFilter.FIND_EDGES).filter(ImageFilter.MaxFilter(3))
    picture.paste(_MARK_COLOUR, mask=outline)
    return _jpeg_uri(picture)


def thumbnail_uri(source: ImageSource) -> str | None:
    """A thumbnail of the image, or None if it cannot be read."""
    try:
        return _jpeg_uri(thumbnail(source, _THUMBNAIL_SIDE))
    except KSPDError:
        return None


def why_uri(explanation: Explanation) -> str:
    """The query and the match side by side, bright where they contribute to the similarity."""
    shape = explanation.pixels.shape[1:3]
    height, width = (round(_PANEL_SIDE * side / max(shape)) for side in shape)
    pair = Image.new("RGB", (2 * width + _PANEL_GAP, height), "white")
    for panel, (pixels, heat) in enumerate(zip(explanation.pixels, explanation.heat, strict=True)):
        shrunk = np.asarray(Image.fromarray(pixels).resize((width, height)))
        pair.paste(_lit(shrunk, _enlarged(heat, shrunk)), (panel * (width + _PANEL_GAP), 0))
    return _jpeg_uri(pair)


class Sighted(NamedTuple):
    """A query, and the stored image that keypoints found in it."""

    query: ImageSource
    stored: ImageSource
    sighting: Sighting


def sighted_uri(sighted: Sighted) -> str | None:
    """The two side by side, with the object outlined and the matches joined. None means that one cannot be read."""
    try:
        query, (left, top, right, bottom) = read_in_frame(sighted.query, _SIGHTED_SIDE)
        pictures = query, read_image(sighted.stored, _SIGHTED_SIDE)
    except KSPDError:
        return None
    query, stored = (ImageOps.contain(picture, (_SIGHTED_SIDE,) * 2) for picture in pictures)
    pair = Image.new("RGB", (2 * _SIGHTED_SIDE + _PANEL_GAP, _SIGHTED_SIDE), "white")
    corners = np.subtract(_SIGHTED_SIDE, [query.size, stored.size]) // 2 + [[0, 0], [_SIGHTED_SIDE + _PANEL_GAP, 0]]

    def in_query(points: Sequence[tuple[float, float]]) -> np.ndarray:
        return np.subtract(points, (left, top)) / (right - left, bottom - top) * query.size

    outline = in_query([*sighted.sighting.outline, sighted.sighting.outline[0]])
    ImageDraw.Draw(query).line(outline.ravel().tolist(), _OUTLINE_COLOUR, 5, "curve")
    for picture, corner in zip((query, stored), corners.tolist(), strict=True):
        pair.paste(picture, corner)
    draw = ImageDraw.Draw(pair, "RGBA")
    starts = in_query(sighted.sighting.points) + corners[0]
    ends = np.multiply(sighted.sighting.stored_points, stored.size) + corners[1]
    for line in np.hstack([starts, ends])[:: 1 + len(starts) // _MOST_LINES].tolist():
        draw.line(line, f"{_OUTLINE_COLOUR}99", 1)
    for point in np.vstack([starts, ends]).tolist():
        draw.circle(point, 3, _MARK_COLOUR, "black")
    return _jpeg_uri(pair)
