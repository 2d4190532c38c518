"""Single images of which the index keeps its own copy."""

import io
import json
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from .._data import ImageSource, as_label, read_image
from .._embedding import Runner, unit_vectors
from .._errors import KSPDError, RequestError
from .._files import digest_of
from .catalogue import Catalogue, Item
from .queries import embed_queries


def _as_file(image: ImageSource) -> bytes:
    """A file's own bytes, once they are known to be an image, or a PIL image as a PNG."""
    source = image.read() if hasattr(image, "read") else image
    picture = read_image(source, min_side=1)
    if not min(picture.size):
        raise KSPDError("The image has no pixels. Check how it was cropped.")
    if isinstance(source, Image.Image):
        picture.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)


def _as_text(what: str, value: object) -> str | None:
    if isinstance(value, Collection) and not isinstance(value, str):
        raise KSPDError(f"{what} is one text or number, not {value!r}.")
    return None if value is None else as_label(str(value))


@dataclass(frozen=True)
class Copy:
    content: bytes
    label: str | None
    id: str | None
    meta: Mapping[str, str]

    @classmethod
    def of(cls, image: ImageSource, label: str | None, id: str | None, meta: Mapping[str, str] | None) -> Self:
        if not isinstance(meta := meta or {}, Mapping) or {"id", "label"} & {str(key).strip() for key in meta}:
            raise KSPDError(f"meta takes columns besides id and label, such as {{'store': 'north'}}, not {meta!r}.")
        columns = {as_label(str(key)) or "": _as_text("A column's value", value) or "" for key, value in meta.items()}
        return cls(_as_file(image), _as_text("A label", label), _as_text("An id", id), columns)

    def embedding(self, runner: Runner) -> np.ndarray:
        vectors = embed_queries(runner, [self.content], with_maps=False)["embedding"].numpy()
        return unit_vectors(vectors, vectors.shape[1], "The image's embedding")[0]

    def add_to(self, catalogue: Catalogue, embed: Callable[[], np.ndarray]) -> str:
        """Returns the image's id. `embed` is called only if the index lacks the image."""
        digest, meta = str(digest_of(self.content)), json.dumps(self.meta) if self.meta else None
        same = [] if self.id else list(filter(catalogue.has_picture, catalogue.find("digest", digest)))
        for item in same:
            catalogue.update(item, item._replace(label=self.label or item.label, meta=meta or item.meta))
        if same:
            return same[0].id
        id = self.id or digest[:16]
        holders = list(catalogue.find("id", id))
        if any(not catalogue.is_copy(holder) and catalogue.has_picture(holder) for holder in holders):
            raise RequestError(
                f"The id {id!r} already names an image that came from a folder or a table. "
                "Nothing was changed. Give another id, or remove that image first."
            )
        vector = embed()
        catalogue.delete([holder.row for holder in holders])
        item = Item(0, id, file_name(self.content, id), self.label, meta, None, digest, b"")
        catalogue.insert_copy(item, vector, self.content)
        return id


def file_name(content: bytes, id: str) -> bytes:
    """For a copy. Never from a user's text, which could name another folder."""
    with Image.open(io.BytesIO(content)) as image:
        suffix = {"JPEG": "jpg", "MPO": "jpg"}.get(str(image.format), str(image.format).lower())
    return f"{digest_of(content + id.encode())}.{suffix}".encode()
