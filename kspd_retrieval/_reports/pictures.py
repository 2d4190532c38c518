"""Pictures as data URIs, so that a page is one file."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from .._data import ImageSource, thumbnail
from .._errors import KSPDError
from .._search import Explanation

_SIDE = 256
_HALF, _GAP = 160, 4
_DIMMEST = 0.25


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _jpeg(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=82)
    return data_uri(buffer.getvalue(), "jpeg")


def thumbnail_uri(source: ImageSource) -> str | None:
    try:
        return _jpeg(thumbnail(source, _SIDE))
    except KSPDError:
        return None


def why_uri(explanation: Explanation) -> str:
    """The query and the match side by side, lit where they carry the similarity, with a line for each keypoint."""
    pair = Image.new("RGB", (2 * _HALF + _GAP, _HALF), "white")
    for side, (pixels, heat) in enumerate(zip(explanation.pixels, explanation.heat, strict=True)):
        light = np.asarray(Image.fromarray(heat).resize((_HALF, _HALF), Image.Resampling.BICUBIC)).clip(0, 1)
        shrunk = np.asarray(Image.fromarray(pixels).resize((_HALF, _HALF)))
        lit = shrunk * (_DIMMEST + (1 - _DIMMEST) * np.sqrt(light[..., None]))
        pair.paste(Image.fromarray(lit.astype(np.uint8)), (side * (_HALF + _GAP), 0))
    if explanation.keypoints is not None:
        draw = ImageDraw.Draw(pair)
        for (x0, y0), (x1, y1) in zip(explanation.keypoints.first, explanation.keypoints.second, strict=True):
            draw.line([(x0 * _HALF, y0 * _HALF), ((1 + x1) * _HALF + _GAP, y1 * _HALF)], "#ffe14d", 2)
    return _jpeg(pair)
