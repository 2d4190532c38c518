"""Crops and resizes a picture to the pixels that a model takes."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from .images import MAX_PIXELS, ImageSource, read_image

# A JPEG is decoded at a reduced size only while it stays this many times the model's input size.
# With a smaller margin, the embedding changes measurably.
DECODE_MARGIN = 12
_MIN_AREA = 0.4  # The least area of a random crop, as a share of the central crop's.
_MAX_STRETCH = 4 / 3  # The largest factor by which a random crop changes the aspect ratio.


@dataclass(frozen=True)
class Preprocessing:
    """The input size and the crop of a model, with the names that timm's data config uses.

    Pixels stay 8-bit here. The encoder normalises them later, on its device.
    """

    height: int
    width: int
    crop_pct: float
    crop_mode: str
    interpolation: str

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        _, height, width = config["input_size"]
        return cls(height, width, config["crop_pct"], config["crop_mode"], config["interpolation"])

    def read(self, source: ImageSource, max_pixels: float = MAX_PIXELS) -> Image.Image:
        return read_image(source, DECODE_MARGIN * max(self.height, self.width), max_pixels)

    def central_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Return the central crop of a picture of this size, as left, top, right and bottom."""
        w, h = width * self.crop_pct, height * self.crop_pct
        if self.crop_mode != "squash":
            scale = min(w / self.width, h / self.height)
            w, h = min(scale * self.width, width), min(scale * self.height, height)
        return (width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2

    def _resize(self, image: Image.Image, box: tuple[float, float, float, float]) -> np.ndarray:
        resample = Image.Resampling[self.interpolation.upper()]
        return np.asarray(image.resize((self.width, self.height), resample, box))

    def pixels(self, source: ImageSource, flip: bool = False) -> np.ndarray:
        """Return the central crop, as uint8 of shape (H, W, 3)."""
        image = self.read(source)
        pixels = self._resize(image, self.central_box(*image.size))
        return pixels[:, ::-1] if flip else pixels

    def random_pixels(self, source: ImageSource, flip: bool, seed: int) -> np.ndarray:
        """Return a random crop from anywhere in the picture, as uint8 of shape (H, W, 3)."""
        rng = random.Random(seed)
        image = self.read(source)
        left, top, right, bottom = self.central_box(*image.size)
        scale = math.sqrt(rng.uniform(_MIN_AREA, 1))
        stretch = _MAX_STRETCH ** rng.uniform(-0.5, 0.5)
        w = min((right - left) * scale * stretch, image.width)
        h = min((bottom - top) * scale / stretch, image.height)
        x = rng.uniform(0, image.width - w)
        y = rng.uniform(0, image.height - h)
        pixels = self._resize(image, (x, y, min(x + w, image.width), min(y + h, image.height)))
        return pixels[:, ::-1] if flip else pixels
