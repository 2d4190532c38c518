"""Reads vectors that no model of ours wrote: an array, a `.npy` or `.npz` file, or a mapping of arrays."""

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
from torch import Tensor

from .._data import Sample, as_label, as_text, require_printable
from .._errors import KSPDError
from .._models import NO_MODEL
from .vectors import Chunk, unit_vectors

_NAMES = ("embeddings", "vectors")
_ROWS_IN_A_CHUNK = 8192


def _as_array(value: Any) -> np.ndarray:
    try:
        return value.detach().float().cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
    except ValueError:  # Its rows differ in length.
        return np.empty(0)


def _as_cell(value: Any) -> str:
    """pandas makes floats of a column of whole numbers that has a gap."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return as_text(value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value))


def _stored_arrays(file: Path) -> Mapping[str, np.ndarray] | None:
    """Return None for a file that `kspd embed` wrote."""
    try:
        loaded = np.load(file, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"vectors": loaded}
        with loaded:
            return None if "format_version" in loaded else dict(loaded)
    except FileNotFoundError:
        raise KSPDError(f"{file} does not exist. Check the path.") from None
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise KSPDError(
            f"{file} is damaged, or holds Python objects, which are never unpickled. "
            "Save it again, with any texts as `np.array(texts, str)`."
        ) from error


@dataclass(frozen=True)
class OwnVectors:
    """It stands in for a `VectorFile`. A vector has no file, so its sample's path is only a name for its id."""

    array: np.ndarray
    samples: Sequence[Sample]
    has_ids: bool
    fingerprint: str = NO_MODEL
    stamps: Mapping[Path, str] = field(default_factory=dict)

    @classmethod
    def in_data(cls, data: object) -> Self | None:
        """Return None if DATA is anything else."""
        if isinstance(data, Path):
            data = _stored_arrays(data) if data.suffix.lower() in (".npy", ".npz") and not data.is_dir() else None
            return None if data is None else cls._of(data)
        if isinstance(data, np.ndarray | Tensor) and data.ndim == 2:
            return cls._of({"vectors": data})
        return cls._of(data) if isinstance(data, Mapping) and any(name in data for name in _NAMES) else None

    @classmethod
    def _of(cls, given: Mapping[str, Any]) -> Self:
        others = dict(given)
        names = [name for name in _NAMES if name in others] or list(others)
        array = _as_array(others.pop(names[0])) if len(names) == 1 else np.empty(0)
        if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
            raise KSPDError("Give the vectors as one array of numbers, (n, dim). Beside others, name it `embeddings`.")
        columns = {}
        for name, values in others.items():
            cells = values.tolist() if isinstance(values, np.ndarray | Tensor) else values
            if _as_array(cells).shape != (len(array),):
                raise KSPDError(
                    f"`{name}` must have one value for each of the {len(array):,} vectors. Or leave it out."
                )
            texts = list(map(_as_cell, cells))
            require_printable(f"`{name}`", "".join(texts))
            columns[{"id": "ids", "label": "labels"}.get(name, name)] = texts
        ids, labels = columns.pop("ids", None), columns.pop("labels", [""] * len(array))
        if ids and (len(set(ids)) < len(ids) or not all(ids)):
            raise KSPDError("`ids` repeats an id, or has a blank one. Give each vector its own.")
        samples = [
            Sample(
                Path(f"vector-{quote(id, '')}"), as_label(labels[i]), None, id, {k: v[i] for k, v in columns.items()}
            )
            for i, id in enumerate(ids or map(str, range(len(array))))
        ]
        return cls(array, samples, ids is not None)

    @property
    def dim(self) -> int:
        return self.array.shape[1]

    def chunks(self, dim: int) -> Iterator[Chunk]:
        for start in range(0, len(self.array), _ROWS_IN_A_CHUNK):
            rows = slice(start, start + _ROWS_IN_A_CHUNK)
            yield self.samples[rows], unit_vectors(self.array[rows], dim, f"The vectors from row {start}")
