"""The `.npz` file of embeddings that `kspd embed` writes, and an index can take as DATA."""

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


def unit_vectors(vectors: object, dim: int, what: str) -> np.ndarray:
    """A user's vectors as (n, dim) in fp32 at unit length. FAISS would take NaN without a word."""
    try:
        rows = np.atleast_2d(np.asarray(vectors, np.float32))
    except (TypeError, ValueError) as error:
        raise KSPDError(f"{what} must be an array of numbers, (n, {dim}).") from error
    if rows.ndim != 2 or rows.shape[1] != dim:
        raise KSPDError(f"{what} must have the shape (n, {dim}), not {rows.shape}. Embed with the index's own model.")
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    if not (sound := np.isfinite(lengths) & (lengths > 0)).all():
        raise KSPDError(f"{what} must be finite and not zero, and row {sound.argmin()} is not. Embed it again.")
    return np.ascontiguousarray(rows / lengths)


def write_vectors(
    target: Path, chunks: Iterable[Chunk], dim: int, fingerprint: str, stamps: Mapping[Path, str | None]
) -> int:
    """Stream the chunks into `target`, and return how many vectors there were.

    `stamps` are the files' from before they were read. An index tells by them what it need not embed again.
    """
    samples: list[Sample] = []
    with atomically(target) as partial, tempfile.TemporaryFile(dir=partial.parent) as spool:
        for chunk, vectors in chunks:  # The array's header needs the count, which is known only at the end.
            samples += chunk
            spool.write(vectors.astype("<f4").tobytes())
        if not samples:
            raise KSPDError("None of the images could be read, so nothing was written.")
        spool.flush()
        columns: dict[str, Any] = {
            "paths": [str(file_of(s.path)) for s in samples],
            "labels": [s.label or "" for s in samples],
        }
        columns["stamps"] = [stamps[s.path] or "" for s in samples]
        if any(sample.id or sample.meta for sample in samples):
            columns |= {"ids": [s.id or "" for s in samples], "meta": [json.dumps(s.meta) for s in samples]}
        if any(boxes := [box_of(sample.path) for sample in samples]):
            columns["boxes"] = [box or _NO_BOX for box in boxes]
        with partial.open("wb") as stream:
            np.savez(
                stream,
                allow_pickle=False,
                embeddings=np.memmap(spool, "<f4", "r", shape=(len(samples), dim)),
                format_version=FORMAT_VERSION if any(boxes) else 1,  # Version 1 lacks only the boxes.
                fingerprint=fingerprint,
                **columns,
            )
    return len(samples)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise KSPDError(f"{file} does not exist. Check the path.") from None
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise KSPDError(f"{file} is damaged, or `kspd embed` did not write it ({error}). Embed again.") from error


@dataclass(frozen=True)
class VectorFile:
    file: Path
    samples: Sequence[Sample]
    fingerprint: str
    stamps: Mapping[Path, str]

    @classmethod
    def read(cls, file: Path) -> Self:
        """Everything but the vectors."""
        with _reading(file), np.load(file, allow_pickle=False) as arrays:
            require_format(str(file), arrays["format_version"].item(), FORMAT_VERSION)
            paths, labels = arrays["paths"].tolist(), arrays["labels"].tolist()
            ids, metas, stamps = (
                arrays[key].tolist() if key in arrays else [""] * len(paths) for key in ("ids", "meta", "stamps")
            )
            boxes = map(tuple, arrays["boxes"].tolist()) if "boxes" in arrays else [_NO_BOX] * len(paths)
            places = zip(paths, boxes, strict=True)
            paths = [with_box(_located(path, file), None if box == _NO_BOX else box) for path, box in places]
            samples = [
                Sample(path, str(label) or None, None, id or None, json.loads(meta) if meta else {})
                for path, label, id, meta in zip(paths, labels, ids, metas, strict=True)
            ]
            stamped = {sample.path: stamp for sample, stamp in zip(samples, stamps, strict=True) if stamp}
            return cls(file, samples, str(arrays["fingerprint"]), stamped)

    def chunks(self, dim: int) -> Iterator[Chunk]:
        with _reading(self.file), zipfile.ZipFile(self.file) as archive, archive.open("embeddings.npy") as stream:
            np.lib.format.read_magic(stream)
            shape, by_column, dtype = np.lib.format.read_array_header_1_0(stream)
            if shape != (len(self.samples), dim) or by_column or dtype.kind != "f":
                raise KSPDError(
                    f"{self.file} holds {dtype} vectors of the shape {shape}, where rows of floats "
                    f"{(len(self.samples), dim)} are needed. Embed with the index's own model."
                )
            step = max(1, _VALUES_IN_A_CHUNK // dim)
            for start in range(0, len(self.samples), step):
                samples = self.samples[start : start + step]
                rows = np.frombuffer(stream.read(len(samples) * dim * dtype.itemsize), dtype).reshape(len(samples), dim)
                yield samples, unit_vectors(rows, dim, f"The vectors of {self.file} from row {start}")


def _located(path: str, file: Path) -> Path:
    located = Path(path)
    return located if located.is_absolute() else absolute(file.parent / path)
