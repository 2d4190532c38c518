"""Encoding thumbnails and heat maps as data URIs, so that a page needs no other file."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from .._data import ImageSource, thumbnail
from .._errors import KSPDError
from .._search import Explanation

_THUMBNAIL_SIDE = 256
# An explanation shows two square panels side by side.
_PANEL_SIDE = 288
_PANEL_GAP = 4
_MIN_BRIGHTNESS = 0.25
_MARK_COLOUR = "#ffe14d"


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
    """The query and the match side by side, bright where they contribute to the similarity.

    If the explanation has keypoints, a line joins each matching pair.
    """
    shape = explanation.pixels.shape[1:3]
    height, width = (round(_PANEL_SIDE * side / max(shape)) for side in shape)
    pair = Image.new("RGB", (2 * width + _PANEL_GAP, height), "white")
    for panel, (pixels, heat) in enumerate(zip(explanation.pixels, explanation.heat, strict=True)):
        shrunk = np.asarray(Image.fromarray(pixels).resize((width, height)))
        pair.paste(_lit(shrunk, _enlarged(heat, shrunk)), (panel * (width + _PANEL_GAP), 0))
    keypoints = explanation.keypoints
    if keypoints is not None:
        draw = ImageDraw.Draw(pair)
        for (x0, y0), (x1, y1) in zip(keypoints.first, keypoints.second, strict=True):
            in_query = (x0 * width, y0 * height)
            in_match = ((1 + x1) * width + _PANEL_GAP, y1 * height)
            draw.line([in_query, in_match], fill=_MARK_COLOUR, width=2)
    return _jpeg_uri(pair)
