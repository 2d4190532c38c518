"""From a user's queries to vectors."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from .._data import ImageSource, View, read_image
from .._embedding import Runner, unit_vectors
from .._errors import KSPDError, RequestError
from .._models import Name, Tensors

Query = ImageSource | np.ndarray | Tensor
Box = tuple[float, float, float, float]


def is_vector(query: Query) -> bool:
    return isinstance(query, np.ndarray | Tensor | list | tuple)


def as_vectors(vectors: object, dim: int) -> np.ndarray:
    array = vectors.detach().float().cpu() if isinstance(vectors, Tensor) else vectors
    return unit_vectors(array, dim, "A query's vectors")


def parse_box(text: str, name: str) -> Box:
    """`name` is that of the option, for the message."""
    try:
        left, top, right, bottom = map(float, text.strip(" []()").split(","))
    except ValueError:
        form = "LEFT,TOP,RIGHT,BOTTOM in pixels, such as 10,20,300,400"
        raise RequestError(f"{name} takes {form}, not {text!r}.") from None
    return left, top, right, bottom


def crops(image: Query, boxes: Iterable[Box]) -> list[Image.Image]:
    """A box is (left, top, right, bottom) in pixels of the upright picture. What lies outside that is cut off."""
    if is_vector(image):
        raise KSPDError("A box crops an image, and this query is a vector. Leave the box out.")
    picture = read_image(image)  # type: ignore[arg-type]
    return [_crop(picture, box) for box in boxes]


def _crop(picture: Image.Image, box: Box) -> Image.Image:
    sides = np.array(box, object)
    if sides.shape != (4,) or not all(hasattr(side, "__float__") for side in sides):
        raise KSPDError(f"A box is four numbers, not {box!r}. query takes one box, and query_boxes a list of them.")
    if np.isfinite(sides := sides.astype(float)).all():
        left, top, right, bottom = np.clip(sides, 0, picture.size * 2).round().astype(int).tolist()
        if min(right - left, bottom - top) > 1:
            return picture.crop((left, top, right, bottom))
    raise KSPDError(
        f"The box {tuple(box)} holds none of this {picture.width} x {picture.height} picture. "
        "Give left, top, right and bottom, in pixels."
    )


def rereadable(query: Query) -> Query:
    """A stream can be read once, and a query may be read again."""
    return query.read() if hasattr(query, "read") else query


def embed_queries(runner: Runner, images: Sequence[ImageSource], with_maps: bool) -> Tensors:
    """The "embedding", and on request the backbone's outputs."""
    outputs: list[Name] = ["embedding", *runner.encoder.maps] if with_maps else ["embedding"]
    embedded = runner.collect([View(image) for image in images], outputs, "Embedding")
    for problem in embedded.problems:
        raise KSPDError(problem)
    return embedded.tensors
