"""Pictures as data URIs, so that a page is one file."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from .._data import ImageSource, thumbnail
from .._errors import KSPDError
from .._search import Explanation

_SIDE = 256
_HALF, _GAP = 160, 4
_DIMMEST = 0.25
_MARK = "#ffe14d"


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def as_jpeg(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=82)
    return buffer.getvalue()


def _jpeg(image: Image.Image) -> str:
    return data_uri(as_jpeg(image), "jpeg")


def _enlarged(heat: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    size = pixels.shape[1], pixels.shape[0]
    return np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BICUBIC)).clip(0, 1)


def _lit(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    light = _DIMMEST + (1 - _DIMMEST) * np.sqrt(_enlarged(heat, pixels)[..., None])
    return Image.fromarray((pixels * light).astype(np.uint8))


def lit_uri(pixels: np.ndarray, heat: np.ndarray) -> str:
    """The pixels, dimmed where the heat is low. Its upper half is outlined, since light shows badly on a dark thing."""
    picture, hot = _lit(pixels, heat), Image.fromarray(_enlarged(heat, pixels) > 0.5).convert("L")
    picture.paste(_MARK, mask=hot.filter(ImageFilter.FIND_EDGES).filter(ImageFilter.MaxFilter(3)))
    return _jpeg(picture)


def thumbnail_uri(source: ImageSource) -> str | None:
    try:
        return _jpeg(thumbnail(source, _SIDE))
    except KSPDError:
        return None


def why_uri(explanation: Explanation) -> str:
    """The query and the match side by side, lit where they carry the similarity, with a line for each keypoint."""
    pair = Image.new("RGB", (2 * _HALF + _GAP, _HALF), "white")
    for side, (pixels, heat) in enumerate(zip(explanation.pixels, explanation.heat, strict=True)):
        shrunk = np.asarray(Image.fromarray(pixels).resize((_HALF, _HALF)))
        pair.paste(_lit(shrunk, heat), (side * (_HALF + _GAP), 0))
    if explanation.keypoints is not None:
        draw = ImageDraw.Draw(pair)
        for (x0, y0), (x1, y1) in zip(explanation.keypoints.first, explanation.keypoints.second, strict=True):
            draw.line([(x0 * _HALF, y0 * _HALF), ((1 + x1) * _HALF + _GAP, y1 * _HALF)], _MARK, 2)
    return _jpeg(pair)
