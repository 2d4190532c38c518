"""Augments a training image after its random crop, with timm's and the user's transforms."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._errors import KSPDError

Transform = Callable[[Image.Image], Any]
# Roughly ImageNet's mean and standard deviation, on the scale from 0 to 255.
_MEAN = 124
_STD = 58


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the three global generators that transforms draw from, and restore them afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


@dataclass(frozen=True)
class Augmentation:
    """The random changes to a training image. It is false if it changes nothing.

    The result depends only on the seed, provided that no other thread draws random numbers.

    Attributes:
        auto_augment: timm's description of a RandAugment policy, such as "rand-m9-mstd0.5".
        color_jitter: How far the brightness, the contrast and the saturation may change.
        erasing: The probability that a random rectangle is replaced by noise.
        transform: The user's own function from a PIL image to a PIL image.
    """

    auto_augment: str | None = None
    color_jitter: float = 0.0
    erasing: float = 0.0
    transform: Transform | None = None

    def __bool__(self) -> bool:
        uses_built_in = bool(self.auto_augment or self.color_jitter or self.erasing)
        return uses_built_in or self.transform is not None

    @cached_property
    def can_go_to_workers(self) -> bool:
        """Whether a worker process can unpickle the transform.

        It cannot if the transform is a lambda, or is defined in the user's main script.
        """
        try:
            return b"__main__" not in pickle.dumps(self.transform)
        except Exception:
            return False

    def _steps(self) -> list[Transform]:
        from timm.data.auto_augment import rand_augment_transform
        from torchvision.transforms import ColorJitter

        steps: list[Transform] = []
        if self.auto_augment:
            try:
                steps.append(rand_augment_transform(self.auto_augment, {"img_mean": (_MEAN,) * 3}))
            except (AssertionError, ValueError) as error:
                raise KSPDError(
                    "data.auto_augment takes one of timm's RandAugment policies, such as rand-m9-mstd0.5."
                ) from error
        if self.color_jitter:
            amount = self.color_jitter
            steps.append(ColorJitter(brightness=amount, contrast=amount, saturation=amount))
        if self.transform is not None:
            steps.append(self.transform)
        return steps

    def _erased(self, pixels: np.ndarray) -> np.ndarray:
        from timm.data.random_erasing import RandomErasing

        # timm fills the rectangle with standard normal noise, so it needs normalised pixels.
        normalised = (torch.tensor(pixels).permute(2, 0, 1).float() - _MEAN) / _STD
        erased = RandomErasing(self.erasing, mode="pixel", device="cpu")(normalised)
        return (erased * _STD + _MEAN).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        """Augment uint8 pixels of shape (H, W, 3). The result has the same shape and type."""
        image = Image.fromarray(pixels)
        size = image.size
        with _seeded(seed):
            for step in self._steps():
                image = step(image)
            if not isinstance(image, Image.Image):
                raise KSPDError(
                    f"The transform must return a PIL image, not a {type(image).__name__}. "
                    "Leave out ToTensor and Normalize: the model does both itself."
                )
            pixels = np.asarray(image.convert("RGB").resize(size))
            return self._erased(pixels) if self.erasing else pixels
