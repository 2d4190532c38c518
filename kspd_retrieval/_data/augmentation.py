"""What is done to a training image after its random crop: timm's augmentations, and the user's own transform."""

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
_GREY, _SPREAD = 124, 58  # Roughly ImageNet's mean and deviation, of 255.


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Transforms draw from the three global generators. They are put back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@dataclass(frozen=True)
class Augmentation:
    """The result follows from the seed, provided that no other thread of the process draws random numbers."""

    auto_augment: str | None = None
    color_jitter: float = 0.0
    erasing: float = 0.0
    transform: Transform | None = None

    def __bool__(self) -> bool:
        return bool(self.auto_augment or self.color_jitter or self.erasing or self.transform is not None)

    @cached_property
    def can_go_to_workers(self) -> bool:
        """A worker does not have the user's script, or a lambda."""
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
                steps.append(rand_augment_transform(self.auto_augment, {"img_mean": (_GREY,) * 3}))
            except (AssertionError, ValueError) as error:
                raise KSPDError("data.auto_augment takes timm's RandAugment, such as rand-m9-mstd0.5.") from error
        if self.color_jitter:
            steps.append(ColorJitter(*[self.color_jitter] * 3))
        return steps + ([] if self.transform is None else [self.transform])

    def _erased(self, pixels: np.ndarray) -> np.ndarray:
        from timm.data.random_erasing import RandomErasing

        normalised = (torch.tensor(pixels).permute(2, 0, 1).float() - _GREY) / _SPREAD
        erased = RandomErasing(self.erasing, mode="pixel", device="cpu")(normalised)
        return (erased * _SPREAD + _GREY).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()

    def __call__(self, pixels: np.ndarray, seed: int) -> np.ndarray:
        """(H, W, 3) bytes to the same."""
        image = Image.fromarray(pixels)
        size = image.size
        with _seeded(seed):
            for step in self._steps():
                image = step(image)
            if not isinstance(image, Image.Image):
                raise KSPDError(
                    f"The transform must give a PIL image, not a {type(image).__name__}. "
                    "Leave out ToTensor and Normalize: the model does those."
                )
            pixels = np.asarray(image.convert("RGB").resize(size))
            return self._erased(pixels) if self.erasing else pixels
