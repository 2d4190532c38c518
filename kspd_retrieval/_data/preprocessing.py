"""From a picture to the pixels that a model takes."""

import math
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from .images import ImageSource, read_image

# A JPEG is decoded small only while it stays this many times the model's size. Less shows in the embedding.
DECODE_MARGIN = 12
_MIN_AREA = 0.4
_MAX_STRETCH = 4 / 3


@dataclass(frozen=True)
class Preprocessing:
    """The geometry in timm's data config. Pixels stay 8-bit: the encoder normalises them, on its device."""

    height: int
    width: int
    crop_pct: float
    crop_mode: str
    interpolation: str

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        _, height, width = config["input_size"]
        return cls(height, width, config["crop_pct"], config["crop_mode"], config["interpolation"])

    def read(self, source: ImageSource) -> Image.Image:
        return read_image(source, min_side=DECODE_MARGIN * max(self.height, self.width))

    def central_box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The part of a picture that the model sees."""
        w, h = width * self.crop_pct, height * self.crop_pct
        if self.crop_mode != "squash":
            scale = min(w / self.width, h / self.height)
            w, h = min(scale * self.width, width), min(scale * self.height, height)
        return (width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2

    def _resize(self, image: Image.Image, box: tuple[float, float, float, float]) -> np.ndarray:
        resample = Image.Resampling[self.interpolation.upper()]
        return np.asarray(image.resize((self.width, self.height), resample, box))

    def pixels(self, source: ImageSource, flip: bool = False) -> np.ndarray:
        """The central view, (H, W, 3)."""
        image = self.read(source)
        pixels = self._resize(image, self.central_box(*image.size))
        return pixels[:, ::-1] if flip else pixels

    def random_pixels(self, source: ImageSource, flip: bool, seed: int) -> np.ndarray:
        """A seeded crop of 40% or more of the central view's area, from anywhere in the picture."""
        rng = random.Random(seed)
        image = self.read(source)
        left, top, right, bottom = self.central_box(*image.size)
        side, stretch = math.sqrt(rng.uniform(_MIN_AREA, 1)), _MAX_STRETCH ** rng.uniform(-0.5, 0.5)
        w = min((right - left) * side * stretch, image.width)
        h = min((bottom - top) * side / stretch, image.height)
        x, y = rng.uniform(0, image.width - w), rng.uniform(0, image.height - h)
        pixels = self._resize(image, (x, y, min(x + w, image.width), min(y + h, image.height)))
        return pixels[:, ::-1] if flip else pixels
