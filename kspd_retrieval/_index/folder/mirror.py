"""A large snapshot's rows as flat files, which are many times as quick to read as the catalogue.

Like the snapshot, they never change. The catalogue knows which rows have changed since, and answers for those.
"""

import json
import mmap
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..._errors import KSPDError
from ..._files import atomically, checksum
from ..._search.faiss_library import faiss
from .catalogue import FolderCatalogue

_ENTRIES, _PLACES, _VECTORS = "entries", "places", "vectors"


@dataclass(frozen=True)
class MirrorInfo:
    """What the catalogue records of the files. The vectors are too many to check by more than their size."""

    folder: str
    sizes: dict[str, int]
    checksums: dict[str, int]


def write_mirror(catalogue: FolderCatalogue, with_vectors: bool) -> MirrorInfo:
    """`entries` has four JSON values a row, `vectors` has fp32 values, and `places` says where a row is in both."""
    folder = catalogue.folder / f"rows-{uuid.uuid4().hex}"
    places = np.full((catalogue.settings.last_row + 1, 3), -1, "<i8")
    with atomically(folder) as partial:
        partial.mkdir()
        with (partial / _ENTRIES).open("wb") as stream:
            end = 0
            for position, item in enumerate(catalogue.items("1 ORDER BY row")):
                entry = [item.id, os.fsdecode(item.path), item.label, json.loads(item.meta or "{}")]
                start, end = end, end + stream.write(json.dumps(entry, separators=(",", ":"))[1:-1].encode())
                places[item.row] = start, end, position
        (partial / _PLACES).write_bytes(places.data)
        if with_vectors:
            with (partial / _VECTORS).open("wb") as stream:
                stream.writelines(vectors.data for _, vectors in catalogue.all_vectors())
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    return MirrorInfo(folder.name, sizes, {name: checksum(folder / name) for name in (_ENTRIES, _PLACES)})


class Mirror:
    """The files, mapped into memory."""

    def __init__(self, index_folder: Path, info: MirrorInfo, dim: int) -> None:
        mapped = {name: _mapped(index_folder / info.folder / name, info) for name in info.sizes}
        self._entries = mapped[_ENTRIES]
        self._places = np.frombuffer(mapped[_PLACES], "<i8").reshape(-1, 3)
        self._vectors = np.frombuffer(mapped[_VECTORS], "<f4").reshape(-1, dim) if _VECTORS in mapped else None

    def entries(self, rows: np.ndarray) -> list[list[Any]]:
        """The ids, the paths, the labels and the columns of rows that the snapshot holds. One call parses them all."""
        starts, ends, _ = self._places[rows].T.tolist()
        values = json.loads(b"[" + b",".join(map(self._entries.__getitem__, map(slice, starts, ends))) + b"]")
        return [values[field::4] for field in range(4)]

    def cosines(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Of each query with its own `rows`, which are (queries, k). No vector is copied. The row -1 gets -inf."""
        assert self._vectors is not None
        positions = np.where(rows < 0, -1, self._places[rows, 2])
        scores = np.empty(rows.shape, np.float32)
        arrays = scores, np.ascontiguousarray(queries, np.float32), self._vectors, positions
        faiss.fvec_inner_products_by_idx(*map(faiss.swig_ptr, arrays), queries.shape[1], *rows.shape)
        return scores


def _mapped(file: Path, info: MirrorInfo) -> mmap.mmap:
    sound = file.stat().st_size == info.sizes[file.name]
    if not sound or (file.name in info.checksums and checksum(file) != info.checksums[file.name]):
        raise KSPDError(f"{file} is damaged. The index's contents are safe: `kspd index rebuild` writes it again.")
    with file.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
