"""Checks, crops and embeds the queries that a user gives."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from .._data import ImageSource, View, read_image
from .._embedding import Runner, unit_vectors
from .._errors import KSPDError, RequestError
from .._models import Name, Tensors

Query = ImageSource | np.ndarray | Tensor
"""An image or its embedding."""

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the picture after it has been turned upright."""


def is_vector(query: Query) -> bool:
    return isinstance(query, np.ndarray | Tensor | list | tuple)


def as_vectors(vectors: object, dim: int) -> np.ndarray:
    """Check a user's vectors, and return them as an fp32 array of unit vectors, (n, dim)."""
    if isinstance(vectors, Tensor):
        vectors = vectors.detach().float().cpu()
    return unit_vectors(vectors, dim, "A query's vectors")


def parse_box(text: str, name: str) -> Box:
    """Parse LEFT,TOP,RIGHT,BOTTOM. `name` is the option's name, for the error message."""
    try:
        left, top, right, bottom = map(float, text.strip(" []()").split(","))
    except ValueError:
        form = "LEFT,TOP,RIGHT,BOTTOM in pixels, such as 10,20,300,400"
        raise RequestError(f"{name} takes {form}, not {text!r}.") from None
    return left, top, right, bottom


def crops(image: Query, boxes: Iterable[Box]) -> list[Image.Image]:
    """Read the image once, and return its crop for each box. Boxes are clipped to the picture."""
    if is_vector(image):
        raise KSPDError("A box crops an image, and this query is a vector. Leave the box out.")
    picture = read_image(image)  # type: ignore[arg-type]
    return [_crop(picture, box) for box in boxes]


def _crop(picture: Image.Image, box: Box) -> Image.Image:
    sides = np.array(box, object)
    if sides.shape != (4,) or not all(hasattr(side, "__float__") for side in sides):
        raise KSPDError(
            f"A box is four numbers, not {box!r}. `query` takes one box, and `query_boxes` takes a list of them."
        )
    sides = sides.astype(float)
    width, height = picture.size
    if np.isfinite(sides).all():
        clipped = np.clip(sides, 0, (width, height, width, height))
        left, top, right, bottom = clipped.round().astype(int).tolist()
        if min(right - left, bottom - top) > 1:
            return picture.crop((left, top, right, bottom))
    raise KSPDError(
        f"The box {tuple(box)} holds none of this {width} x {height} picture. "
        "Give left, top, right and bottom, in pixels."
    )


def rereadable(query: Query) -> Query:
    """Replace an open file with its bytes, since a query may have to be read more than once."""
    return query.read() if hasattr(query, "read") else query


def embed_queries(runner: Runner, images: Sequence[ImageSource], with_maps: bool) -> Tensors:
    """Return the images' "embedding", (images, dim), and with `with_maps` their feature maps too.

    Raises:
        KSPDError: If any image cannot be read.
    """
    outputs: list[Name] = ["embedding"]
    if with_maps:
        outputs.extend(runner.encoder.maps)
    embedded = runner.collect([View(image) for image in images], outputs, "Embedding")
    if embedded.problems:
        raise KSPDError(embedded.problems[0])
    return embedded.tensors
