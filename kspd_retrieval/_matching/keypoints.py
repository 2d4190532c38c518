"""Finds a picture's keypoints, with RootSIFT descriptors, and packs those of a stored picture."""

import io
import struct
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from .._errors import require_format

FORMAT_VERSION = 1
# A picture is seen at its own size, within these limits on its longer side. A small one is enlarged, at most to twice
# its size, since SIFT finds little in fine print.
QUERY_SIDES, STORED_SIDES = (480, 640), (400, 480)
_MOST_OF_A_QUERY, _MOST_STORED = 1200, 512
_MARGIN = 0.04  # SIFT finds nothing at the very edge of a picture.
_PREVIEW = 64
_LEVELS = 50  # A RootSIFT value rarely exceeds 0.3, so this fits it in four bits.
_HEADER = struct.Struct("<HHHH4f")


def _at_working_size(image: Image.Image, sides: tuple[int, int]) -> Image.Image:
    scale = min(2, np.clip(max(image.size), *sides) / max(image.size))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC)


def _detect(rgb: np.ndarray, most: int, margin: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    import cv2

    grey = np.pad(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), margin, "edge")
    found, descriptors = cv2.SIFT.create(most).detectAndCompute(grey, None)
    if not found:
        descriptors = np.zeros((0, 128), np.float32)
    points = np.array([complex(*each.pt) for each in found], np.complex64) - complex(margin, margin)
    frames = np.array([each.size * np.exp(1j * np.radians(each.angle)) for each in found], np.complex64)
    # OpenCV's order depends on its threads, and it keeps more than `most` when they tie.
    order = np.lexsort((np.angle(frames), points.imag, points.real, -np.array([each.response for each in found])))[
        :most
    ]
    return points[order], frames[order], np.sqrt(descriptors / descriptors.sum(1, keepdims=True).clip(1))[order]


@dataclass(frozen=True)
class Keypoints:
    """The local features of a picture. Positions and directions in the plane are complex numbers.

    Attributes:
        points: (n,), in pixels of the working size.
        frames: (n,). A frame's length is its keypoint's scale, and its angle the keypoint's orientation.
        descriptors: (n, 128), at unit length.
        size: The working size, as width and height.
        pixels: Of a query, the picture at that size in RGB. Of a stored picture, a small RGBA copy of its object.
        box: What all this covers of the picture: in pixels for a query, and otherwise in fractions of the sides.
    """

    points: np.ndarray
    frames: np.ndarray
    descriptors: np.ndarray
    size: tuple[int, int]
    pixels: np.ndarray
    box: tuple[float, ...]

    def in_picture(self, fractions: np.ndarray) -> np.ndarray:
        """Convert (x, y) from fractions of the working size to the units of `box`."""
        start, end = np.reshape(self.box, (2, 2))
        return start + fractions * (end - start)

    @classmethod
    def of_query(cls, picture: Image.Image, box: tuple[float, ...]) -> Self:
        import cv2

        picture = _at_working_size(picture, QUERY_SIDES)
        pixels = np.asarray(picture)
        smooth = cv2.GaussianBlur(pixels, (0, 0), max(picture.size) / 240)  # It will be sampled on a coarse grid.
        return cls(*_detect(pixels, _MOST_OF_A_QUERY), picture.size, smooth, box)

    @classmethod
    def unpack(cls, content: bytes) -> Self:
        """Read what `packed_keypoints` returned."""
        version, count, width, height, *box = _HEADER.unpack_from(content)
        require_format("An image's keypoints", version, FORMAT_VERSION)
        file = io.BytesIO(content[_HEADER.size :])
        points, frames = np.frombuffer(file.read(8 * count), "<f2").astype(np.float32).view(np.complex64).reshape(2, -1)
        pairs = np.frombuffer(file.read(64 * count), np.uint8).reshape(count, 64)
        descriptors = np.hstack([pairs >> 4, pairs & 15]).astype(np.float32)
        descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True).clip(1)
        with Image.open(io.BytesIO(file.read()), formats=["WEBP"]) as preview:
            return cls(points, frames, descriptors, (width, height), np.asarray(preview.convert("RGBA")), tuple(box))


def packed_keypoints(cutout: Image.Image, box: tuple[float, ...]) -> bytes:
    """Find the keypoints of an RGBA object, which is `box` in its picture. docs/formats.md describes the bytes."""
    picture = _at_working_size(cutout.convert("RGB"), STORED_SIDES)
    points, frames, descriptors = _detect(np.asarray(picture), _MOST_STORED, round(_MARGIN * max(picture.size)))
    levels = np.rint(descriptors * _LEVELS).clip(0, 15).astype(np.uint8)
    file = io.BytesIO()
    file.write(_HEADER.pack(FORMAT_VERSION, len(points), *picture.size, *box))
    file.write(np.concatenate([points, frames]).view(np.float32).astype("<f2").tobytes())
    file.write((levels[:, :64] << 4 | levels[:, 64:]).tobytes())
    width, height = (max(1, round(side * _PREVIEW / max(cutout.size))) for side in cutout.size)
    cutout.resize((width, height), Image.Resampling.BOX).save(preview := io.BytesIO(), "WEBP", quality=95)
    return file.getvalue() + preview.getvalue()
