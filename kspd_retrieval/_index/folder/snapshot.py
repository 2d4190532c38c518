"""Writes and loads a snapshot: an index's images as they were at one moment, in files that are quick to search.

A snapshot is a folder that never changes, so readers need no lock. It has a FAISS index, and a `.npy` file for each
array of a `Segment`. Looking a match up there is many times as quick as in SQLite.
"""

import json
import os
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..._errors import KSPDError
from ..._files import atomically, checksum
from ..._search.faiss_library import faiss
from ..records import Filter, Record, label_tag
from ..store import BATCH
from .database import LIVE, Database
from .faiss_index import FaissIndex, Tuning, choose, filled_index

OWN_COPY = -1  # The `home` of an entry whose path is the name of a `Record.picture`.
IMAGES = f"SELECT row, id, path, picture, home, label, meta, vector FROM records JOIN vectors USING (row) WHERE {LIVE}"
_INDEX = "index.faiss"
_VECTORS = "vectors.npy"
_ARRAYS = ("rows", "groups", "tags", "tag_owners", "entries", "ends")
_VALUES_IN_AN_ENTRY = 5
_MAPPED_FROM = 2**26  # A FAISS file of this many bytes or more is mapped into memory, and not read.


@dataclass(frozen=True)
class Segment:
    """Some images as arrays, in which each image has a position.

    Attributes:
        rows: Their rows in the database.
        groups: A number that the images of one class share. An image without a label has its own.
        tags, tag_owners: Every image's `Record.filter_tags`, and for each tag its image's position.
        entries: Every image's id, path, home, label and columns, as five JSON values, each followed by a comma.
        ends: Where each image's bytes end in `entries`.
    """

    rows: np.ndarray
    groups: np.ndarray
    tags: np.ndarray
    tag_owners: np.ndarray
    entries: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, images: Iterable[Sequence[Any]]) -> Self:
        """Create it from results of the query `IMAGES`."""
        rows, groups, tags, tag_counts, entries = [], [], [], [], []
        for row, id, path, picture, home, label, meta, _ in images:
            rows.append(row)
            groups.append(-row if label is None else label_tag(label))
            own_tags = Record(id, label=label, meta=json.loads(meta)).filter_tags()
            tags += own_tags
            tag_counts.append(len(own_tags))
            values = [id, picture, OWN_COPY, label] if path is None else [id, os.fsdecode(path), home, label]
            entries.append(f"{json.dumps(values, separators=(',', ':'))[1:-1]},{meta},".encode())
        return cls(
            rows=np.array(rows, np.int64),
            groups=np.array(groups, np.int64),
            tags=np.array(tags, np.int64),
            tag_owners=np.repeat(np.arange(len(rows)), np.array(tag_counts, np.int64)),
            entries=np.frombuffer(b"".join(entries), np.uint8),
            ends=np.cumsum(list(map(len, entries)), dtype=np.int64),
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        arrays = {name: [getattr(part, name) for part in parts] for name in _ARRAYS}
        images = size = 0
        for number, part in enumerate(parts):
            arrays["tag_owners"][number] = part.tag_owners + images
            arrays["ends"][number] = part.ends + size
            images, size = images + len(part.rows), size + len(part.entries)
        return cls(**{name: np.concatenate(pieces) for name, pieces in arrays.items()})

    @cached_property
    def classes(self) -> np.ndarray:
        """The `groups`, numbered from 0."""
        return np.unique(self.groups, return_inverse=True)[1]

    def passing(self, only: Filter) -> np.ndarray:
        """Return a mask of the images that pass the filter."""
        passes = np.ones(len(self.rows), bool)
        for tags in only.tags():
            meets = np.zeros(len(self.rows), bool)
            meets[self.tag_owners[np.isin(self.tags, np.array(tags, np.int64))]] = True
            passes &= meets
        return passes

    def look_up(self, positions: np.ndarray) -> list[list[Any]]:
        """Return five lists: the images' ids, paths, homes, labels and columns."""
        ends = self.ends[positions]
        sizes = ends - np.where(positions > 0, self.ends[positions - 1], 0)
        text = self.entries[np.repeat(ends - np.cumsum(sizes), sizes) + np.arange(sizes.sum())].tobytes()
        values = json.loads(b"[" + text + b"0]")  # One call parses much faster than many.
        return [values[field:-1:_VALUES_IN_AN_ENTRY] for field in range(_VALUES_IN_AN_ENTRY)]


@dataclass(frozen=True)
class Snapshot:
    """A loaded snapshot. `left_out` has the positions that its FAISS index lacks."""

    segment: Segment
    faiss_index: FaissIndex
    left_out: np.ndarray


def write_snapshot(database: Database, parent: Path) -> dict[str, Any]:
    """Write the transaction's images to a new folder in `parent`, and return the description that loads it."""
    count, dim = database.settings["count"], database.settings["dim"]
    preset = choose(database.settings["preset"], count)
    folder = parent / f"snapshot-{uuid.uuid4().hex}"
    with atomically(folder) as partial:
        partial.mkdir()
        parts, cursor = [], database.sql.execute(f"{IMAGES} ORDER BY row")
        with (partial / _VECTORS).open("wb") as stream:
            np.lib.format.write_array_header_1_0(
                stream, {"descr": "<f4", "fortran_order": False, "shape": (count, dim)}
            )
            while images := cursor.fetchmany(BATCH):
                parts.append(Segment.of(images))
                stream.write(database.as_vectors([image[-1] for image in images]).data)
        segment = Segment.joined(parts)
        for name in _ARRAYS:
            _save(partial / f"{name}.npy", getattr(segment, name))
        tuning, is_flat = _write_index(partial, preset)
        if is_flat:  # The FAISS index has the same bytes.
            (partial / _VECTORS).unlink()
        # The vectors have no checksum, since they are too large to read whenever an index is opened.
        files = {
            file.name: [file.stat().st_size, None if file.name == _VECTORS else checksum(file)]
            for file in partial.iterdir()
        }
    revision = database.settings["revision"]
    return {"name": folder.name, "revision": revision, "preset": preset, "tuning": asdict(tuning), "files": files}


def _save(file: Path, array: np.ndarray) -> None:
    with file.open("wb") as stream:  # `np.save` would not say that the disk is full.
        np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(array))
        stream.write(array.data)


def _write_index(folder: Path, preset: str) -> tuple[Tuning, bool]:
    vectors = _mapped(folder / _VECTORS)
    index, left_out = filled_index(preset, vectors)
    tuning = FaissIndex.tuned(index, vectors, left_out, preset).tuning
    _save(folder / "left_out.npy", left_out)
    with (folder / _INDEX).open("wb") as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))
    return tuning, isinstance(index, faiss.IndexFlat)


def _mapped(file: Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="c"))  # torch wants an array that it could write to.


def _read_index(file: Path) -> Any:
    with file.open("rb") as stream:
        # On Windows, FAISS can open only ASCII paths. Reading through Python has no such limit.
        if file.stat().st_size < _MAPPED_FROM or not str(file).isascii():
            return faiss.read_index(faiss.PyCallbackIOReader(stream.read))
        try:
            return faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        except RuntimeError:
            file.stat()  # If a writer has just deleted the file, raise FileNotFoundError instead.
            raise


def load_snapshot(parent: Path, description: dict[str, Any]) -> Snapshot:
    folder = parent / description["name"]
    for name, (size, crc) in description["files"].items():  # FAISS accepts a damaged file, or crashes on it.
        file = folder / name
        if file.stat().st_size != size or (crc is not None and checksum(file) != crc):
            raise KSPDError(f"{file} is damaged. The index's contents are safe: `kspd index rebuild` writes it again.")
    index = _read_index(folder / _INDEX)
    if _VECTORS in description["files"]:
        vectors = _mapped(folder / _VECTORS)
    else:  # A view of the index's own memory, which `FaissIndex` keeps alive.
        vectors = faiss.rev_swig_ptr(index.get_xb(), index.ntotal * index.d).reshape(-1, index.d)
    segment = Segment(**{name: _mapped(folder / f"{name}.npy") for name in _ARRAYS})
    faiss_index = FaissIndex(index, vectors, Tuning(**description["tuning"]))
    return Snapshot(segment, faiss_index, np.load(folder / "left_out.npy"))
