"""Single images of which the index keeps its own copy."""

import hashlib
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image

from .._data import COPIES, ImageSource, Sample, View, as_label, read_image
from .._embedding import Runner, unit_vectors
from .._errors import KSPDError
from .._files import atomically
from .catalogue import Catalogue
from .items import Listing, Update


def _as_file(image: ImageSource) -> bytes:
    """A file's own bytes, once they are known to be an image, or a PIL image as a PNG."""
    source = image.read() if hasattr(image, "read") else image
    picture = read_image(source, min_side=1)
    if isinstance(source, Image.Image):
        picture.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()
    return Path(source).read_bytes() if isinstance(source, str | os.PathLike) else bytes(source)


@dataclass(frozen=True)
class Copy:
    content: bytes
    label: str | None
    id: str
    meta: Mapping[str, str]

    @classmethod
    def of(cls, image: ImageSource, label: str | None, id: str | None, meta: Mapping[str, str] | None) -> Self:
        """With no id, the same bytes are the same image."""
        if not isinstance(meta or {}, Mapping) or {"id", "label"} & set(meta or {}):
            raise KSPDError(f"meta takes columns besides id and label, such as {{'store': 'north'}}, not {meta!r}.")
        content = _as_file(image)
        label, id = (None if name is None else as_label(str(name)) for name in (label, id))
        columns = {as_label(str(key)) or "": as_label(str(value)) or "" for key, value in (meta or {}).items()}
        return cls(content, label, id or hashlib.sha256(content).hexdigest()[:12], columns)

    @property
    def file_name(self) -> str:
        """Never from a user's text, which could name another folder."""
        with Image.open(io.BytesIO(self.content)) as image:
            suffix = {"JPEG": "jpg", "MPO": "jpg"}.get(str(image.format), str(image.format).lower())
        return f"{hashlib.sha256(self.content + self.id.encode()).hexdigest()[:24]}.{suffix}"

    def add_to(self, catalogue: Catalogue, runner: Runner) -> None:
        """The caller holds the lock."""
        file = catalogue.folder / COPIES / self.file_name
        if not file.exists():
            with atomically(file) as partial:
                partial.write_bytes(self.content)
        update = Update(catalogue, Listing(file.parent, None, [Sample(file, self.label, None, self.id, self.meta)]))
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
