"""Single images of which the index keeps its own copy."""

import io
import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image

from .._data import COPIES, ImageSource, Sample, View, as_label, read_image
from .._embedding import Runner, unit_vectors
from .._errors import KSPDError
from .._files import atomically, digest_of
from .catalogue import Catalogue
from .items import Listing, Update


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

    def _file_name(self, id: str) -> str:
        """Never from a user's text, which could name another folder."""
        with Image.open(io.BytesIO(self.content)) as image:
            suffix = {"JPEG": "jpg", "MPO": "jpg"}.get(str(image.format), str(image.format).lower())
        return f"{digest_of(self.content + id.encode())}.{suffix}"

    def add_to(self, catalogue: Catalogue, runner: Runner) -> str:
        """Returns the image's id. The caller holds the lock."""
        digest = str(digest_of(self.content))
        same = [] if self.id else [item for item in catalogue.items("digest = ?", digest) if item.file.exists()]
        for item in same:
            meta = json.dumps(self.meta) if self.meta else item.meta
            catalogue.update(item, item._replace(label=self.label or item.label, meta=meta))
        if same:
            return same[0].id
        self._store(catalogue, runner, id := self.id or digest[:12])
        return id

    def _store(self, catalogue: Catalogue, runner: Runner, id: str) -> None:
        file = catalogue.folder / COPIES / self._file_name(id)
        if not file.exists():
            with atomically(file) as partial:
                partial.write_bytes(self.content)
        update = Update(catalogue, Listing(file.parent, None, [Sample(file, self.label, None, id, self.meta)]))
        if pending := update.plan():
            embedded = runner.collect([View(file)], ["embedding"], "Embedding")
            for problem in embedded.problems:
                raise KSPDError(problem)
            vectors = embedded.tensors["embedding"].numpy()
            update.put(pending, unit_vectors(vectors, catalogue.settings.dim, "The image's embedding"))


def sweep_copies(catalogue: Catalogue) -> None:
    """Delete those that no item names. They are known by their names alone, since the index may have moved."""
    if (folder := catalogue.folder / COPIES).is_dir():
        used = {item.file.name for item in catalogue.items("instr(path, ?)", COPIES.encode())}
        for file in folder.iterdir():
            if file.name not in used:
                with suppress(OSError):  # Windows keeps a file that a reader has open.
                    file.unlink()
