"""Adds single images, such as uploads, of which the index keeps its own copy."""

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
from .filters import OWN_COLUMNS
from .queries import embed_queries


def _file_content(image: ImageSource) -> bytes:
    """Check that the image can be read, and return its file's bytes. A PIL image becomes a PNG."""
    source = image.read() if hasattr(image, "read") else image
    picture = read_image(source, min_side=1)
    if min(picture.size) == 0:
        raise KSPDError("The image has no pixels. Check how it was cropped.")
    if isinstance(source, Image.Image):
        buffer = io.BytesIO()
        picture.save(buffer, "PNG")
        return buffer.getvalue()
    if isinstance(source, str | os.PathLike):
        return Path(source).read_bytes()
    return bytes(source)


def _as_text(what: str, value: object) -> str | None:
    """Return a user's value as it is stored. `what` is the subject of the error message."""
    if value is None:
        return None
    if isinstance(value, Collection) and not isinstance(value, str):
        raise KSPDError(f"{what} must be one text or number, not {value!r}.")
    return as_label(str(value))


def _as_columns(meta: Mapping[str, str] | None) -> dict[str, str]:
    if not meta:
        return {}
    if not isinstance(meta, Mapping) or any(str(key).strip() in OWN_COLUMNS for key in meta):
        example = {"store": "north"}
        raise KSPDError(f"meta takes columns besides id and label, such as {example}, not {meta!r}.")
    columns = {}
    for key, value in meta.items():
        name = as_label(str(key)) or ""
        columns[name] = _as_text("A column's value", value) or ""
    return columns


@dataclass(frozen=True)
class Copy:
    """One image that the index will keep itself. `content` is the bytes of its file."""

    content: bytes
    label: str | None
    id: str | None
    meta: Mapping[str, str]

    @classmethod
    def of(cls, image: ImageSource, label: str | None, id: str | None, meta: Mapping[str, str] | None) -> Self:
        """Check the arguments of `Index.add_image`, and read the image."""
        columns = _as_columns(meta)
        return cls(_file_content(image), _as_text("A label", label), _as_text("An id", id), columns)

    def embedding(self, runner: Runner) -> np.ndarray:
        """Return the image's embedding as a unit vector, (dim,)."""
        vectors = embed_queries(runner, [self.content], with_maps=False)["embedding"].numpy()
        return unit_vectors(vectors, vectors.shape[1], "The image's embedding")[0]

    def add_to(self, catalogue: Catalogue, embed: Callable[[], np.ndarray]) -> str:
        """Add the image as `Index.add_image` describes, and return its id.

        `embed` returns the image's embedding. It is not called if an item is only updated.
        """
        digest = str(digest_of(self.content))
        meta = json.dumps(self.meta) if self.meta else None
        if not self.id:
            duplicates = list(filter(catalogue.has_picture, catalogue.find("digest", digest)))
            for item in duplicates:
                updated = item._replace(label=self.label or item.label, meta=meta or item.meta)
                catalogue.update(item, updated)
            if duplicates:
                return duplicates[0].id

        id = self.id or digest[:16]
        replaced = list(catalogue.find("id", id))
        if any(not catalogue.is_copy(item) and catalogue.has_picture(item) for item in replaced):
            raise RequestError(
                f"The id {id!r} already names an image that came from a folder or a table. "
                "Nothing was changed. Give another id, or remove that image first."
            )
        vector = embed()
        catalogue.delete([item.row for item in replaced])
        path = file_name(self.content, id)
        item = Item(0, id, path, self.label, meta, stamp=None, digest=digest, source=b"")
        catalogue.insert_copy(item, vector, self.content)
        return id


def file_name(content: bytes, id: str) -> bytes:
    """Return the name of a copy's file. It is a hash, as a user's id could name another folder."""
    with Image.open(io.BytesIO(content)) as image:
        suffix = str(image.format).lower()
    if suffix in ("jpeg", "mpo"):  # MPO is a JPEG with extra frames, which some cameras write.
        suffix = "jpg"
    return f"{digest_of(content + id.encode())}.{suffix}".encode()
