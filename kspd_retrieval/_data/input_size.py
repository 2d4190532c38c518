"""Chooses the height and width of a model's input from the shapes of the pictures."""

from collections.abc import Sequence

import numpy as np

from .._models import (
    DEFAULT_BACKBONE,
    ImageSize,
    ModelSource,
    PooledNet,
    load_model,
    names_backbone,
    sides_of,
    usual_input,
)
from .images import shape_of
from .sample import Sample
from .synthetic import are_a_catalogue

_MOST_AREA = 1.6  # Times that of the square. Pictures of very mixed shapes would otherwise cost any amount.
_MOST_ASPECT = 4
_MOST_MEASURED = 512
_FOR_A_PHONE = (4 / 3) ** 0.5
_NEARLY = 1.12  # A few odd pictures leave the square as it is.


def input_for(shapes: Sequence[tuple[int, int]], side: int, step: int, crop_pct: float) -> tuple[int, int]:
    """Return the smallest input that shows these pictures whole, as large on average as a central square would.

    An input of the median shape needs the least padding. A picture that is padded to fit it shrinks all the same, and
    the input grows to make up for that.

    Args:
        shapes: The pictures' widths and heights.
        side: The side of that square.
        step: The input's height and width are multiples of this, unless it is the square itself.
        crop_pct: The share of a picture's shorter side that the square covers.
    """
    if not shapes:
        return side, side
    aspects = np.log([width / height for width, height in shapes])
    typical = np.clip(np.median(aspects), -np.log(_MOST_ASPECT), np.log(_MOST_ASPECT))
    growth = min(np.abs(aspects).mean() + np.abs(aspects - typical).mean(), np.log(_MOST_AREA))
    height, width = (side * np.exp((growth + sign * typical) / 2) for sign in (-1, 1))
    if max(height, width) < _NEARLY * side:
        return side, side
    return max(1, round(height / crop_pct / step)) * step, max(1, round(width / crop_pct / step)) * step


def size_for(backbone: str, samples: Sequence[Sample], given: ImageSize | None = None) -> tuple[int, int]:
    """Return the height and width at which a backbone should see these images, unless a size is `given`."""
    if given is not None:
        return sides_of(given)
    height, width, step, crop_pct = usual_input(backbone)
    if step is None:
        return height, width
    if are_a_catalogue(samples):  # Its queries are not of its shapes, but a phone's, held either way.
        side = round(height * _FOR_A_PHONE / step) * step
        return side, side
    paths = sorted(sample.path for sample in samples)
    shapes = map(shape_of, paths[:: 1 + len(paths) // _MOST_MEASURED])
    return input_for([shape for shape in shapes if shape], height, step, crop_pct)


def model_for(source: ModelSource | None, samples: Sequence[Sample], image_size: ImageSize | None = None) -> PooledNet:
    """Load a copy of MODEL. A plain backbone gets the input that suits these images."""
    if names_backbone(source):
        image_size = size_for(str(source or DEFAULT_BACKBONE), samples, image_size)
    return load_model(source, image_size=image_size, copy=True)
