"""The FAISS file of an index: written once, tuned against exact search, and never changed."""

import hashlib
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..._console import warn
from ..._errors import KSPDError
from ..._files import atomically, checksum
from ..._search.faiss_library import faiss
from ..._search.neighbours import Found, merge, scan
from .catalogue import FolderCatalogue
from .mirror import Mirror, MirrorInfo, write_mirror
from .on_gpu import MAX_K, GpuCopy
from .presets import POINTS_IN_A_LIST, choose, empty_index

TARGET_RECALL = 0.95
# Tuning aims higher, since it sees only a sample, and real queries lie further from the stored vectors.
_AIM = 0.97
_QUERIES, _K = 300, 10
_MAX_REFINE, _MAX_EF = 64, 2048
_MAPPED_FROM = 2**26
_MIRRORED_FROM = 10_000


@dataclass(frozen=True)
class SnapshotInfo:
    """What the catalogue records of its snapshot.

    Attributes:
        last_row: The newest row that it can hold.
        parameters: FAISS's `nprobe` or `efSearch`.
        refine: 0 if its scores are exact. Otherwise it fetches this many times k, to be scored exactly.
        recall: Of the 10 nearest neighbours, against exact search.
        mirror: The fields of its `MirrorInfo`, if it is large.
    """

    file: str
    preset: str
    last_row: int
    size: int = 0
    checksum: int = 0
    parameters: dict[str, int] = field(default_factory=dict)
    refine: int = 0
    recall: float = 1.0
    mirror: dict[str, Any] | None = None


def verify(folder: Path, info: SnapshotInfo) -> None:
    """FAISS reads a damaged file without a word, or crashes on it."""
    file = folder / info.file
    if file.stat().st_size != info.size or checksum(file) != info.checksum:
        raise KSPDError(f"{file} is damaged. The vectors are safe: `kspd index rebuild` writes it again.")


class Snapshot:
    """Safe to search from many threads."""

    def __init__(self, index: Any, info: SnapshotInfo, catalogue: FolderCatalogue) -> None:
        self.index, self.info = index, info
        self.mirror = None
        if info.mirror:
            self.mirror = Mirror(catalogue.folder, MirrorInfo(**info.mirror), catalogue.settings.dim)
        self._twins = catalogue.twins() if catalogue.is_current else {}
        self._on_gpu: GpuCopy | None = None
        for name, value in info.parameters.items():
            faiss.ParameterSpace().set_index_parameter(index, name, value)

    @classmethod
    def load(cls, catalogue: FolderCatalogue, info: SnapshotInfo, device: torch.device) -> Self:
        verify(catalogue.folder, info)
        file = catalogue.folder / info.file
        with file.open("rb") as stream:
            # On Windows FAISS opens only ASCII paths; Python's own files have no such limit.
            if info.size >= _MAPPED_FROM and str(file).isascii():
                try:
                    index = faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
                except RuntimeError:
                    file.stat()  # Raises if a writer has just replaced it.
                    raise
            else:
                index = faiss.read_index(faiss.PyCallbackIOReader(stream.read))
        snapshot = cls(index, info, catalogue)
        snapshot._on_gpu = GpuCopy.of(index, device)
        return snapshot

    def search(self, catalogue: FolderCatalogue, queries: np.ndarray, k: int) -> Found:
        """Exact cosines. Rows that have been removed may be among them."""
        depth = min(k * max(1, self.info.refine), self.index.ntotal)
        searched = self._on_gpu if self._on_gpu and depth <= MAX_K else self.index
        scores, rows = searched.search(queries, depth)
        if not self.info.refine:
            return self._with_twins(scores, rows, k) if self._twins else (scores, rows)
        if self.mirror:
            return merge([(self.mirror.cosines(queries, rows), rows)], k)
        step = max(1, 2**20 // (depth * queries.shape[1]))
        for start in range(0, len(queries), step):
            part = slice(start, start + step)
            alive, vectors = catalogue.vectors(rows[part])
            if not len(alive):
                rows[part] = -1
                continue
            places = np.searchsorted(alive, rows[part]).clip(max=len(alive) - 1)
            scores[part] = np.einsum("qd,qkd->qk", queries[part], vectors[places])
            rows[part][alive[places] != rows[part]] = -1
        return merge([(scores, rows)], k)

    def _with_twins(self, scores: np.ndarray, rows: np.ndarray, k: int) -> Found:
        """After each row, those that have the same vector."""
        all_scores, all_rows = np.full((len(rows), k), -np.inf, np.float32), np.full((len(rows), k), -1)
        for query, found in enumerate(rows.tolist()):
            filled = 0
            for score, row in zip(scores[query], found, strict=True):
                same = [row, *self._twins.get(row, [])[:k]][: k - filled]
                place = query, slice(filled, filled := filled + len(same))
                all_scores[place], all_rows[place] = score, same
        return all_scores, all_rows


def _knob(index: Any) -> tuple[str, int, int] | None:
    """The parameter that trades time for recall, with its first and its largest value."""
    if (lists := faiss.try_extract_index_ivf(index)) is not None:
        return "nprobe", 1, lists.nlist
    with suppress(RuntimeError):
        faiss.ParameterSpace().set_index_parameter(index, "efSearch", 16)
        return "efSearch", 16, _MAX_EF
    return None


def _tune(index: Any, info: SnapshotInfo, catalogue: FolderCatalogue, sample: np.ndarray) -> SnapshotInfo:
    """Raise the knob or the refinement, whichever gains more, until the recall is reached."""
    own, queries = catalogue.vectors(sample)
    k = min(_K + 1, catalogue.settings.count)
    truth, _ = scan(queries, catalogue.all_vectors(), k)

    def measured(candidate: SnapshotInfo) -> SnapshotInfo:
        scores, rows = Snapshot(index, candidate, catalogue).search(catalogue, queries, k)
        # By score, so that a tie counts. A query's own vector is too easy to count.
        hits = (scores >= truth[:, -1:] - 1e-5) & (rows >= 0) & (rows != own[:, None])
        return replace(candidate, recall=float(np.minimum(hits.sum(1), k - 1).mean() / (k - 1)) if k > 1 else 1.0)

    scores, rows = index.search(queries, 1)
    exact = [vector @ query for row, query in zip(rows, queries, strict=True) for vector in catalogue.vectors(row)[1]]
    lossless = np.allclose(scores[rows >= 0], exact, atol=2e-6, rtol=0)
    knob = _knob(index)
    info = measured(replace(info, parameters={knob[0]: knob[1]} if knob else {}, refine=0 if lossless else 1))
    while info.recall < _AIM:
        steps = [replace(info, refine=2 * info.refine)] if 0 < info.refine < _MAX_REFINE else []
        if knob and (value := info.parameters[knob[0]]) < knob[2]:
            steps.insert(0, replace(info, parameters={knob[0]: min(value + max(1, value // 2), knob[2])}))
        if not steps:
            break
        info = max(map(measured, steps), key=lambda step: step.recall)
    if info.recall < TARGET_RECALL:
        warn(f"The preset {info.preset} finds only {info.recall:.0%} of the true neighbours. Rebuild with another.")
    return info


def _distinct_vectors(catalogue: FolderCatalogue) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each vector once, with its other rows noted as twins. In a graph, copies link only to each other: a trap."""
    first: dict[bytes, int] = {}
    for rows, vectors in catalogue.all_vectors():
        keys = (hashlib.blake2b(vector, digest_size=16).digest() for vector in vectors)
        firsts = np.array([first.setdefault(key, row) for key, row in zip(keys, rows.tolist(), strict=True)])
        is_new = firsts == rows
        catalogue.add_twins(zip(rows[~is_new].tolist(), firsts[~is_new].tolist(), strict=True))
        yield rows[is_new], vectors[is_new]


def write_snapshot(catalogue: FolderCatalogue) -> None:
    """Write a snapshot of the transaction's vectors. It counts once the transaction is committed."""
    settings = catalogue.settings
    catalogue.forget_snapshot()
    catalogue.sum_classes_again()
    if not settings.count:
        return
    index = empty_index(settings.preset, settings.count, settings.dim)
    info = SnapshotInfo(
        f"snapshot-{uuid.uuid4().hex}.faiss", choose(settings.preset, settings.count), settings.last_row
    )
    shuffled = np.random.default_rng(0).permutation(catalogue.rows())
    try:
        if not index.is_trained:
            lists = faiss.try_extract_index_ivf(index)
            index.train(catalogue.vectors(shuffled[: POINTS_IN_A_LIST * max(256, lists.nlist if lists else 0)])[1])
        is_graph = isinstance(faiss.downcast_index(index.index), faiss.IndexHNSWFlat)
        for rows, vectors in _distinct_vectors(catalogue) if is_graph else catalogue.all_vectors():
            index.add_with_ids(vectors, rows)
    except RuntimeError as error:
        cause = str(error).rpartition("failed: ")[2]
        raise KSPDError(f"FAISS cannot build {info.preset} on {settings.count:,} images: {cause}. Use exact.") from None
    if not isinstance(faiss.downcast_index(index.index), faiss.IndexFlat):
        info = _tune(index, info, catalogue, shuffled[-_QUERIES:])
    file = catalogue.folder / info.file
    with atomically(file) as partial, partial.open("wb") as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))
    if settings.count >= _MIRRORED_FROM:
        info = replace(info, mirror=asdict(write_mirror(catalogue, with_vectors=info.refine > 0)))
    settings.snapshot = asdict(replace(info, size=file.stat().st_size, checksum=checksum(file)))
