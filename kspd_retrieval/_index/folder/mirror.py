"""Writes and reads the mirror: a copy of a large snapshot's rows in flat files.

A search must look up each match, and these files are many times as quick to read as SQLite. Like
the snapshot, they never change. The catalogue's table `touched` lists the rows that have changed
since, and those are read from SQLite. A mirror is a folder with these files:

- `entries` has each row's id, path, label and columns, as four JSON values with commas between.
- `vectors` has the fp32 vectors. It exists only if the snapshot's own scores are approximate.
- `places` is an int64 array, (last row + 1, 3). For each row it has the start and the end of the
  row's bytes in `entries`, and the row's position in `vectors`. An absent row has -1.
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

_ENTRIES = "entries"
_PLACES = "places"
_VECTORS = "vectors"
_VALUES_IN_AN_ENTRY = 4


@dataclass(frozen=True)
class MirrorInfo:
    """What the catalogue records about a mirror: its folder's name, and how to check its files.

    The file of vectors has no checksum, since it is too large to read whenever an index is opened.
    """

    folder: str
    sizes: dict[str, int]
    checksums: dict[str, int]


def write_mirror(catalogue: FolderCatalogue, with_vectors: bool) -> MirrorInfo:
    """Write all of the catalogue's rows to a new mirror."""
    folder = catalogue.folder / f"rows-{uuid.uuid4().hex}"
    places = np.full((catalogue.settings.last_row + 1, 3), -1, "<i8")
    with atomically(folder) as partial:
        partial.mkdir()
        with (partial / _ENTRIES).open("wb") as stream:
            start = 0
            for position, item in enumerate(catalogue.items("1 ORDER BY row")):
                entry = [item.id, os.fsdecode(item.path), item.label, item.columns]
                without_brackets = json.dumps(entry, separators=(",", ":"))[1:-1]
                end = start + stream.write(without_brackets.encode())
                places[item.row] = start, end, position
                start = end
        (partial / _PLACES).write_bytes(places.data)
        if with_vectors:
            with (partial / _VECTORS).open("wb") as stream:
                stream.writelines(vectors.data for _, vectors in catalogue.all_vectors())
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    checksums = {name: checksum(folder / name) for name in (_ENTRIES, _PLACES)}
    return MirrorInfo(folder.name, sizes, checksums)


class Mirror:
    """A mirror's files, checked and mapped into memory."""

    def __init__(self, index_folder: Path, info: MirrorInfo, dim: int) -> None:
        mapped = {name: _mapped(index_folder / info.folder / name, info) for name in info.sizes}
        self._entries = mapped[_ENTRIES]
        self._places = np.frombuffer(mapped[_PLACES], "<i8").reshape(-1, 3)
        self._vectors: np.ndarray | None = None
        if _VECTORS in mapped:
            self._vectors = np.frombuffer(mapped[_VECTORS], "<f4").reshape(-1, dim)

    def entries(self, rows: np.ndarray) -> list[list[Any]]:
        """Return four lists: the rows' ids, paths, labels and columns. Every row must exist."""
        starts, ends, _ = self._places[rows].T.tolist()
        # The entries are joined into one JSON list, since one call parses that much faster.
        texts = map(self._entries.__getitem__, map(slice, starts, ends))
        values = json.loads(b"[" + b",".join(texts) + b"]")
        return [values[field::_VALUES_IN_AN_ENTRY] for field in range(_VALUES_IN_AN_ENTRY)]

    def cosines(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return each query's exact cosine with each of its candidates, without copying a vector.

        Args:
            queries: Unit vectors, (queries, dim).
            rows: Each query's candidates, (queries, k). The row -1 gets the cosine -inf.
        """
        assert self._vectors is not None
        positions = np.where(rows < 0, -1, self._places[rows, 2])
        queries = np.ascontiguousarray(queries, np.float32)
        query_count, k = rows.shape
        cosines = np.empty((query_count, k), np.float32)
        pointers = map(faiss.swig_ptr, (cosines, queries, self._vectors, positions))
        faiss.fvec_inner_products_by_idx(*pointers, queries.shape[1], query_count, k)
        return cosines


def _mapped(file: Path, info: MirrorInfo) -> mmap.mmap:
    is_intact = file.stat().st_size == info.sizes[file.name]
    if is_intact and file.name in info.checksums:
        is_intact = checksum(file) == info.checksums[file.name]
    if not is_intact:
        raise KSPDError(f"{file} is damaged. The index's contents are safe: `kspd index rebuild` writes it again.")
    with file.open("rb") as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
