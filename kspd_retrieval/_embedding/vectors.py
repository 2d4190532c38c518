"""Writes and reads the `.npz` file of embeddings that `kspd embed` creates for an index."""

import json
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from .._data import Sample
from .._errors import KSPDError, require_format
from .._files import absolute, atomically, box_of, file_of, with_box

FORMAT_VERSION = 2
_NO_BOX = 0, 0, 0, 0
_VALUES_IN_A_CHUNK = 2**22

Chunk = tuple[Sequence[Sample], np.ndarray]
"""Some samples, and their embeddings (n, dim)."""


def unit_vectors(vectors: object, dim: int, what: str) -> np.ndarray:
    """Check a user's vectors, and return them as (n, dim) in fp32, at unit length.

    FAISS would accept NaN silently, so it is refused here. `what` names the vectors in errors.
    """
    try:
        rows = np.atleast_2d(np.asarray(vectors, np.float32))
    except (TypeError, ValueError) as error:
        raise KSPDError(f"{what} must be an array of numbers, (n, {dim}).") from error
    if rows.ndim != 2 or rows.shape[1] != dim:
        raise KSPDError(f"{what} must have the shape (n, {dim}), not {rows.shape}. Embed with the index's own model.")
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    is_valid = np.isfinite(lengths) & (lengths > 0)
    if not is_valid.all():
        raise KSPDError(
            f"{what} must be finite and not zero, but row {is_valid.argmin()} is zero or not "
            "finite. Embed that image again."
        )
    return np.ascontiguousarray(rows / lengths)


def _columns_of(samples: Sequence[Sample], stamps: Mapping[Path, str | None]) -> dict[str, Any]:
    """Return the file's arrays that describe the samples. An empty string is a missing value."""
    columns: dict[str, Any] = {
        "paths": [str(file_of(sample.path)) for sample in samples],
        "labels": [sample.label or "" for sample in samples],
        "stamps": [stamps[sample.path] or "" for sample in samples],
    }
    if any(sample.id or sample.meta for sample in samples):
        columns["ids"] = [sample.id or "" for sample in samples]
        columns["meta"] = [json.dumps(sample.meta) for sample in samples]
    boxes = [box_of(sample.path) for sample in samples]
    if any(boxes):
        columns["boxes"] = [box or _NO_BOX for box in boxes]
    return columns


def write_vectors(
    target: Path,
    chunks: Iterable[Chunk],
    dim: int,
    fingerprint: str,
    stamps: Mapping[Path, str | None],
) -> int:
    """Write the chunks to `target` without keeping their vectors in memory, and return their count.

    Args:
        fingerprint: The fingerprint of the model that computed the vectors.
        stamps: Each image file's stamp, taken before the file was read. An index compares stamps
            to find the files that have not changed, which it need not embed again.
    """
    samples: list[Sample] = []
    with atomically(target) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        # The array's header needs the final count, so the vectors first go to a temporary file.
        for chunk, vectors in chunks:
            samples += chunk
            spool.write(vectors.astype("<f4").tobytes())
        if not samples:
            raise KSPDError("None of the images could be read, so nothing was written.")
        spool.flush()

        with partial.open("wb") as stream:
            np.savez(
                stream,
                allow_pickle=False,
                embeddings=np.memmap(spool, "<f4", "r", shape=(len(samples), dim)),
                format_version=FORMAT_VERSION,
                fingerprint=fingerprint,
                **_columns_of(samples, stamps),
            )
    return len(samples)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    """Turn the errors of reading a missing or damaged file into a KSPDError."""
    try:
        yield
    except FileNotFoundError:
        raise KSPDError(f"{file} does not exist. Check the path.") from None
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise KSPDError(f"{file} is damaged, or `kspd embed` did not write it ({error}). Embed again.") from error


@dataclass(frozen=True)
class VectorFile:
    """A file that `write_vectors` wrote. Its vectors stay on disk until `chunks` reads them."""

    file: Path
    samples: Sequence[Sample]
    fingerprint: str
    stamps: Mapping[Path, str]

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read everything in the file except the vectors."""
        with _reading(file), np.load(file, allow_pickle=False) as arrays:
            require_format(str(file), arrays["format_version"].item(), FORMAT_VERSION)
            paths = arrays["paths"].tolist()
            labels = arrays["labels"].tolist()

            def optional(key: str, missing: Any) -> list[Any]:
                return arrays[key].tolist() if key in arrays else [missing] * len(paths)

            ids = optional("ids", "")
            metas = optional("meta", "")
            stamps = optional("stamps", "")
            boxes = optional("boxes", _NO_BOX)

            samples = []
            stamped = {}
            rows = zip(paths, boxes, labels, ids, metas, stamps, strict=True)
            for stored_path, box, label, image_id, meta_json, stamp in rows:
                path = _image_path(stored_path, tuple(box), file)
                meta = json.loads(meta_json) if meta_json else {}
                samples.append(Sample(path, str(label) or None, None, image_id or None, meta))
                if stamp:
                    stamped[path] = stamp
            return cls(file, samples, str(arrays["fingerprint"]), stamped)

    @property
    def dim(self) -> int:
        with _reading(self.file), zipfile.ZipFile(self.file) as archive, archive.open("embeddings.npy") as stream:
            np.lib.format.read_magic(stream)
            return np.lib.format.read_array_header_1_0(stream)[0][-1]

    def chunks(self, dim: int) -> Iterator[Chunk]:
        """Yield the samples in chunks, with their vectors (n, dim) at unit length."""
        with (
            _reading(self.file),
            zipfile.ZipFile(self.file) as archive,
            archive.open("embeddings.npy") as stream,
        ):
            np.lib.format.read_magic(stream)
            shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(stream)
            expected_shape = (len(self.samples), dim)
            if shape != expected_shape or is_column_major or dtype.kind != "f":
                raise KSPDError(
                    f"{self.file} contains {dtype} vectors of the shape {shape}, but rows of floats "
                    f"of the shape {expected_shape} are needed. Embed with the index's own model."
                )
            step = max(1, _VALUES_IN_A_CHUNK // dim)
            for start in range(0, len(self.samples), step):
                samples = self.samples[start : start + step]
                data = stream.read(len(samples) * dim * dtype.itemsize)
                rows = np.frombuffer(data, dtype).reshape(len(samples), dim)
                what = f"The vectors of {self.file} from row {start}"
                yield samples, unit_vectors(rows, dim, what)


def _image_path(stored_path: str, box: Any, file: Path) -> Path:
    """Return an image's absolute path, with any box. A relative path starts at `file`'s folder."""
    path = Path(stored_path)
    if not path.is_absolute():
        path = absolute(file.parent / stored_path)
    return with_box(path, None if box == _NO_BOX else box)
