"""Crops or pads, and resizes, a picture to the pixels that a model takes."""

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

Box = tuple[float, float, float, float]  # Left, top, right and bottom.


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
    fill: tuple[int, ...] = (124, 116, 104)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        _, height, width = config["input_size"]
        fill = tuple(round(255 * mean) for mean in config["mean"])  # As in timm. It is normalised to zero.
        return cls(height, width, config["crop_pct"], config["crop_mode"], config["interpolation"], fill)

    def read(self, source: ImageSource, max_pixels: float = MAX_PIXELS) -> Image.Image:
        return read_image(source, DECODE_MARGIN * max(self.height, self.width), max_pixels)

    def seen_box(self, width: int, height: int) -> Box:
        """Return what the model sees of a picture of this size. With "border", that reaches beyond the picture."""
        w, h = width * self.crop_pct, height * self.crop_pct
        if self.crop_mode == "border":
            scale = max(w / self.width, h / self.height)
            w, h = scale * self.width, scale * self.height
        elif self.crop_mode != "squash":
            scale = min(w / self.width, h / self.height)
            w, h = min(scale * self.width, width), min(scale * self.height, height)
        return (width - w) / 2, (height - h) / 2, (width + w) / 2, (height + h) / 2

    def _resize(self, image: Image.Image, box: Box, flip: bool) -> np.ndarray:
        """Scale `box` to the input's size. Where it reaches beyond the picture, the input has the colour `fill`."""
        left, top, right, bottom = box
        inside = max(left, 0), max(top, 0), min(right, image.width), min(bottom, image.height)
        across, down = self.width / (right - left), self.height / (bottom - top)
        width, height = max(1, round((inside[2] - inside[0]) * across)), max(1, round((inside[3] - inside[1]) * down))
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()], inside)
        if resized.size != (self.width, self.height):
            corner = int((inside[0] - left) * across + 0.25), int((inside[1] - top) * down + 0.25)
            padded = Image.new("RGB", (self.width, self.height), self.fill)
            padded.paste(resized, corner)
            resized = padded
        return np.asarray(resized)[:, ::-1] if flip else np.asarray(resized)

    def pixels(self, source: ImageSource, flip: bool = False) -> np.ndarray:
        """Return what the model sees, as uint8 of shape (H, W, 3)."""
        image = self.read(source)
        return self._resize(image, self.seen_box(*image.size), flip)

    def random_pixels(self, source: ImageSource, flip: bool, seed: int) -> np.ndarray:
        """Return a random crop from anywhere in the picture, as uint8 of shape (H, W, 3)."""
        rng = random.Random(seed)
        image = self.read(source)
        left, top, right, bottom = self.seen_box(*image.size)
        scale = math.sqrt(rng.uniform(_MIN_AREA, 1))
        stretch = _MAX_STRETCH ** rng.uniform(-0.5, 0.5)
        w, h = (right - left) * scale * stretch, (bottom - top) * scale / stretch
        if self.crop_mode != "border":
            w, h = min(w, image.width), min(h, image.height)
        x, y = rng.uniform(0, image.width - w), rng.uniform(0, image.height - h)
        return self._resize(image, (x, y, x + w, y + h), flip)
