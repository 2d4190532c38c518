"""Writes, tunes and searches the snapshot: a FAISS index of the catalogue's vectors at one moment.

A snapshot is never changed after it is written, so readers can search it without a lock. `Searcher`
corrects its results for later changes, until there are enough of them to write a new snapshot.
"""

import hashlib
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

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
from .presets import POINTS_PER_CENTROID, PQ_CENTROIDS, choose, empty_index

TARGET_RECALL = 0.95  # A lower recall causes a warning.
# Tuning aims higher, since it sees only a sample, and real queries are harder than stored vectors.
_TUNING_RECALL = 0.97
_TUNING_QUERIES = 300
_TUNING_K = 10
_MAX_REFINE = 64
_MIN_EF_SEARCH = 16
_MAX_EF_SEARCH = 2048

_MAPPED_FROM = 2**26  # A file of this many bytes or more is mapped into memory, and not read.
_MIRRORED_FROM = 10_000  # A snapshot of this many images or more gets a mirror.
_RESCORED_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True)
class SnapshotInfo:
    """What the catalogue records about its snapshot.

    Attributes:
        file: The file's name. `size` and `checksum` show whether it is damaged.
        last_row: The catalogue's newest row when the snapshot was written.
        parameters: The tuned value of FAISS's `nprobe` or `efSearch`, if the index has either.
        refine: 0 if FAISS's scores are exact. Otherwise a search fetches `refine` times k
            candidates, and scores them again with the exact vectors.
        recall: The share of the ten true nearest neighbours that a search finds.
        mirror: The fields of its `MirrorInfo`, if it has a mirror.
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


def _read_index(file: Path, info: SnapshotInfo) -> Any:
    # The file is checked first, since FAISS either accepts a damaged file or crashes on it.
    if file.stat().st_size != info.size or checksum(file) != info.checksum:
        raise KSPDError(f"{file} is damaged. The vectors are safe: `kspd index rebuild` writes it again.")
    with file.open("rb") as stream:
        # On Windows, FAISS can open only ASCII paths. Reading through Python has no such limit.
        if info.size < _MAPPED_FROM or not str(file).isascii():
            return faiss.read_index(faiss.PyCallbackIOReader(stream.read))
        try:
            return faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        except RuntimeError:
            file.stat()  # If a writer has just deleted the file, raise FileNotFoundError instead.
            raise


class Snapshot:
    """A loaded snapshot, whose FAISS index is `index`. Many threads may search it at once."""

    def __init__(self, index: Any, info: SnapshotInfo, catalogue: FolderCatalogue) -> None:
        self.index = index
        self.info = info
        self.mirror = None
        if info.mirror:
            self.mirror = Mirror(catalogue.folder, MirrorInfo(**info.mirror), catalogue.settings.dim)
        self._twins = catalogue.twins() if catalogue.has_latest_format else {}
        self._on_gpu: GpuCopy | None = None
        for name, value in info.parameters.items():
            faiss.ParameterSpace().set_index_parameter(index, name, value)

    @classmethod
    def load(cls, catalogue: FolderCatalogue, info: SnapshotInfo, device: torch.device) -> Self:
        index = _read_index(catalogue.folder / info.file, info)
        snapshot = cls(index, info, catalogue)
        snapshot._on_gpu = GpuCopy.of(index, device)
        return snapshot

    def search(self, catalogue: FolderCatalogue, queries: np.ndarray, k: int) -> Found:
        """Return up to `k` neighbours per query, with exact cosines. Some may be removed rows."""
        depth = min(k * max(1, self.info.refine), self.index.ntotal)
        if self._on_gpu and depth <= MAX_K:
            scores, rows = self._on_gpu.search(queries, depth)
        else:
            scores, rows = self.index.search(queries, depth)

        if not self.info.refine:
            if self._twins:
                return self._with_twins(scores, rows, k)
            return scores, rows
        if self.mirror:
            scores = self.mirror.cosines(queries, rows)
        else:
            _rescore_from_catalogue(catalogue, queries, scores, rows)
        return merge([(scores, rows)], k)

    def _with_twins(self, scores: np.ndarray, rows: np.ndarray, k: int) -> Found:
        """Insert each row's twins after it, and keep the first `k`. See `_distinct_vectors`."""
        all_scores = np.full((len(rows), k), -np.inf, np.float32)
        all_rows = np.full((len(rows), k), -1)
        for query, query_rows in enumerate(rows.tolist()):
            start = 0
            for score, row in zip(scores[query], query_rows, strict=True):
                twins = self._twins.get(row, [])[:k]
                group = [row, *twins][: k - start]
                end = start + len(group)
                all_scores[query, start:end] = score
                all_rows[query, start:end] = group
                start = end
        return all_scores, all_rows


def _rescore_from_catalogue(
    catalogue: FolderCatalogue, queries: np.ndarray, scores: np.ndarray, rows: np.ndarray
) -> None:
    """Overwrite `scores`, (queries, depth), with exact cosines, and removed `rows` with -1."""
    depth, dim = rows.shape[1], queries.shape[1]
    batch_size = max(1, _RESCORED_VALUES_AT_ONCE // (depth * dim))
    for start in range(0, len(queries), batch_size):
        batch = slice(start, start + batch_size)
        batch_rows = rows[batch]  # This is a view, so writing to it changes `rows`.
        existing_rows, vectors = catalogue.vectors(batch_rows)
        if not len(existing_rows):
            batch_rows[:] = -1
            continue
        positions = np.searchsorted(existing_rows, batch_rows).clip(max=len(existing_rows) - 1)
        scores[batch] = np.einsum("qd,qkd->qk", queries[batch], vectors[positions])
        batch_rows[existing_rows[positions] != batch_rows] = -1


class _Parameter(NamedTuple):
    """A search parameter of FAISS that trades time for recall, with the range to try."""

    name: str
    lowest: int
    highest: int


def _search_parameter(index: Any) -> _Parameter | None:
    ivf = faiss.try_extract_index_ivf(index)
    if ivf is not None:
        return _Parameter("nprobe", 1, ivf.nlist)
    try:  # Setting it is the way to learn whether the index has a graph somewhere inside.
        faiss.ParameterSpace().set_index_parameter(index, "efSearch", _MIN_EF_SEARCH)
    except RuntimeError:
        return None
    return _Parameter("efSearch", _MIN_EF_SEARCH, _MAX_EF_SEARCH)


def _has_exact_scores(index: Any, catalogue: FolderCatalogue, queries: np.ndarray) -> bool:
    """Return whether FAISS's score for each query's first result is the exact cosine."""
    scores, rows = index.search(queries, 1)
    exact = []
    for query_rows, query in zip(rows, queries, strict=True):
        _, vectors = catalogue.vectors(query_rows)  # It is empty if FAISS found nothing.
        exact += [vector @ query for vector in vectors]
    return np.allclose(scores[rows >= 0], exact, atol=2e-6, rtol=0)


def _next_steps(info: SnapshotInfo, parameter: _Parameter | None) -> list[SnapshotInfo]:
    """Return the ways to search more thoroughly: a higher parameter, and more refinement."""
    steps = []
    if parameter:
        value = info.parameters[parameter.name]
        if value < parameter.highest:
            raised = min(value + max(1, value // 2), parameter.highest)
            steps.append(replace(info, parameters={parameter.name: raised}))
    if 0 < info.refine < _MAX_REFINE:
        steps.append(replace(info, refine=2 * info.refine))
    return steps


def _tune(index: Any, info: SnapshotInfo, catalogue: FolderCatalogue, sample: np.ndarray) -> SnapshotInfo:
    """Return `info` with the `parameters` and the `refine` that reach the recall, if any do.

    The stored vectors of the rows `sample` serve as queries. Each round takes whichever of the
    `_next_steps` gains the most recall against an exact search.
    """
    own_rows, queries = catalogue.vectors(sample)
    # Each query finds its own vector, which is too easy to count. So one more result is fetched.
    k = min(_TUNING_K + 1, catalogue.settings.count)
    true_scores, _ = scan(queries, catalogue.all_vectors(), k)

    def with_recall(candidate: SnapshotInfo) -> SnapshotInfo:
        scores, rows = Snapshot(index, candidate, catalogue).search(catalogue, queries, k)
        if k <= 1:
            return replace(candidate, recall=1.0)
        # Results are compared by score and not by row, so that a tie counts as found.
        is_near_enough = scores >= true_scores[:, -1:] - 1e-5
        hits = is_near_enough & (rows >= 0) & (rows != own_rows[:, None])
        recall = np.minimum(hits.sum(1), k - 1).mean() / (k - 1)
        return replace(candidate, recall=float(recall))

    if not _has_exact_scores(index, catalogue, queries):
        info = replace(info, refine=1)
    parameter = _search_parameter(index)
    if parameter:
        info = replace(info, parameters={parameter.name: parameter.lowest})
    info = with_recall(info)
    while info.recall < _TUNING_RECALL:
        steps = _next_steps(info, parameter)
        if not steps:
            break
        info = max(map(with_recall, steps), key=lambda step: step.recall)
    if info.recall < TARGET_RECALL:
        warn(
            f"The preset {info.preset} finds only {info.recall:.0%} of the true neighbours. "
            "Choose another with `kspd index rebuild --preset`."
        )
    return info


def _distinct_vectors(catalogue: FolderCatalogue) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield chunks of rows and vectors, with each distinct vector only under its first row.

    The later rows with that vector are its "twins", and are recorded in the catalogue. In an HNSW
    graph, many equal vectors would link only to each other, and a search could not get out again.
    """
    first_row_of: dict[bytes, int] = {}
    for rows, vectors in catalogue.all_vectors():
        firsts = []
        for row, vector in zip(rows.tolist(), vectors, strict=True):
            digest = hashlib.blake2b(vector, digest_size=16).digest()
            firsts.append(first_row_of.setdefault(digest, row))
        first_rows = np.array(firsts)
        is_twin = first_rows != rows
        catalogue.add_twins(zip(rows[is_twin].tolist(), first_rows[is_twin].tolist(), strict=True))
        yield rows[~is_twin], vectors[~is_twin]


def _train(index: Any, catalogue: FolderCatalogue, shuffled_rows: np.ndarray) -> None:
    centroids = PQ_CENTROIDS
    if ivf := faiss.try_extract_index_ivf(index):
        centroids = max(centroids, ivf.nlist)
    _, vectors = catalogue.vectors(shuffled_rows[: POINTS_PER_CENTROID * centroids])
    index.train(vectors)


def _add_vectors(index: Any, catalogue: FolderCatalogue) -> None:
    is_graph = isinstance(faiss.downcast_index(index.index), faiss.IndexHNSWFlat)
    chunks = _distinct_vectors(catalogue) if is_graph else catalogue.all_vectors()
    for rows, vectors in chunks:
        index.add_with_ids(vectors, rows)


def write_snapshot(catalogue: FolderCatalogue) -> None:
    """Write a snapshot of the transaction's vectors, and recompute the class sums.

    Readers begin to use it when the transaction is committed. An empty index has no snapshot.
    """
    settings = catalogue.settings
    catalogue.forget_snapshot()
    catalogue.recompute_class_sums()
    if not settings.count:
        return
    index = empty_index(settings.preset, settings.count, settings.dim)
    info = SnapshotInfo(
        file=f"snapshot-{uuid.uuid4().hex}.faiss",
        preset=choose(settings.preset, settings.count),
        last_row=settings.last_row,
    )
    # Training takes rows from the front of this order, and tuning takes them from the back.
    shuffled_rows = np.random.default_rng(0).permutation(catalogue.rows())
    try:
        if not index.is_trained:
            _train(index, catalogue, shuffled_rows)
        _add_vectors(index, catalogue)
    except RuntimeError as error:
        _, _, cause = str(error).rpartition("failed: ")
        raise KSPDError(
            f"FAISS cannot build {info.preset} on {settings.count:,} images: {cause}. Use the preset exact."
        ) from None
    if not isinstance(faiss.downcast_index(index.index), faiss.IndexFlat):
        info = _tune(index, info, catalogue, shuffled_rows[-_TUNING_QUERIES:])

    file = catalogue.folder / info.file
    with atomically(file) as partial, partial.open("wb") as stream:
        faiss.write_index(index, faiss.PyCallbackIOWriter(stream.write))
    if settings.count >= _MIRRORED_FROM:
        mirror = write_mirror(catalogue, with_vectors=info.refine > 0)
        info = replace(info, mirror=asdict(mirror))
    settings.snapshot = asdict(replace(info, size=file.stat().st_size, checksum=checksum(file)))
