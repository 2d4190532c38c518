"""Builds the FAISS index of a preset, tunes it, and searches it.

A preset is "auto", the name of a TOML file in `indexes/`, or a FAISS factory string. The ids of an index are the
positions of its vectors, and nothing is ever added to it or removed from it.
"""

import functools
import hashlib
import math
import re
import threading
import tomllib
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from ..._console import warn
from ..._errors import KSPDError, unknown
from ..._files import shipped
from ..._search.faiss_library import count_gpus, faiss
from ..._search.neighbours import Nearest, merge, nearest

_POINTS_PER_CENTROID = 39  # FAISS warns if it has fewer training vectors than this for a centroid.
_PQ_CENTROIDS = 256  # A product quantiser has this many centroids for each one-byte code.
_MAX_PQ_CODES = 64
_ADDED_AT_ONCE = 2**13

_TARGET_RECALL = 0.95  # A lower recall causes a warning.
# Tuning aims higher, since it sees only a sample, and real queries are harder than stored vectors.
_TUNING_RECALL = 0.97
_TUNING_QUERIES = 300
_TUNING_K = 10
_MAX_REFINE = 64
_MIN_EF_SEARCH = 16
_MAX_EF_SEARCH = 2048

_MAX_K_ON_GPU = 2048  # On a GPU, FAISS allows no larger k or nprobe.
_HANDLES_BYTES = 2**29
_SCRATCH_BYTES = 2**28  # By default FAISS takes up to 1.5 GB of a GPU, which the model may need.


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    return {name: tomllib.loads(file.read_text(encoding="utf-8")) for name, file in shipped("indexes").items()}


def choose(preset: str, count: int) -> str:
    """Return the preset that "auto" means for `count` images. Any other is returned unchanged."""
    if preset != "auto":
        return preset
    starts = {name: definition.get("auto_from", math.inf) for name, definition in _presets().items()}
    return max((name for name, start in starts.items() if start <= count), key=starts.__getitem__)


def _factory_string(preset: str, count: int, dim: int) -> str:
    preset = choose(preset, count)
    if preset not in _presets():
        return re.sub("IDMap2?,|,IDMap2?", "", preset)
    # `lists` is the number of IVF clusters. `codes` is the number of pieces into which a product
    # quantiser splits a vector, so it must divide the vector's size.
    lists = max(1, min(2 * math.isqrt(count), count // _POINTS_PER_CENTROID))
    codes = max(number for number in range(1, _MAX_PQ_CODES + 1) if dim % number == 0)
    return _presets()[preset]["factory"].format(lists=lists, codes=codes)


def fewest_images(preset: str, count: int, dim: int) -> int:
    """Return how many vectors FAISS needs to train this preset: one for each centroid."""
    factory = _factory_string(preset, count, dim)
    centroids = [int(number) for number in re.findall(r"IVF(\d+)", factory)]
    if "PQ" in factory:
        centroids.append(_PQ_CENTROIDS)
    return max([1, *centroids])


def empty_index(preset: str, count: int, dim: int) -> Any:
    """Return an untrained FAISS index. Raises if the preset is unknown, does not suit `dim`, or needs more images."""
    try:
        index = faiss.index_factory(dim, _factory_string(preset, count, dim), faiss.METRIC_INNER_PRODUCT)
    except RuntimeError:
        cause = unknown("preset", preset, ["auto", *_presets()])
        raise KSPDError(f"{cause} Or give a FAISS factory string that suits {dim} values.") from None
    fewest = fewest_images(preset, count, dim)
    if count < fewest:
        raise KSPDError(
            f"The preset {preset} needs {fewest:,} images or more, and there are {count:,}. Use the preset exact."
        )
    return index


def twins_in(vectors: np.ndarray) -> np.ndarray:
    """Return a mask of the vectors that repeat an earlier one."""
    digests = np.array([hashlib.blake2b(vector, digest_size=16).digest() for vector in vectors])
    is_twin = np.ones(len(vectors), bool)
    is_twin[np.unique(digests, return_index=True)[1]] = False
    return is_twin


def filled_index(preset: str, vectors: np.ndarray) -> tuple[Any, np.ndarray]:
    """Return the preset's index of `vectors`, and the positions of those that it leaves out."""
    index = empty_index(preset, *vectors.shape)
    left_out = np.empty(0, np.int64)
    try:
        if not index.is_trained:
            ivf = faiss.try_extract_index_ivf(index)
            wanted = _POINTS_PER_CENTROID * max(_PQ_CENTROIDS, ivf.nlist if ivf else 0)
            index.train(vectors[np.sort(_shuffled(len(vectors))[:wanted])])
        # In a graph, many equal vectors would link only to each other, and a search could not get out again.
        if isinstance(index, faiss.IndexHNSWFlat) and (is_twin := twins_in(vectors)).any():
            index, left_out = faiss.IndexIDMap(index), np.flatnonzero(is_twin)
            for positions in np.array_split(np.flatnonzero(~is_twin), 1 + len(vectors) // _ADDED_AT_ONCE):
                index.add_with_ids(vectors[positions], positions)
        else:
            for start in range(0, len(vectors), _ADDED_AT_ONCE):
                index.add(vectors[start : start + _ADDED_AT_ONCE])
    except RuntimeError as error:
        _, _, cause = str(error).rpartition("failed: ")
        message = f"FAISS cannot build {preset} on {len(vectors):,} images: {cause}. Use the preset exact."
        raise KSPDError(message) from None
    return index, left_out


def _shuffled(count: int) -> np.ndarray:
    """Training takes vectors from the front of this order, and tuning takes them from the back."""
    return np.random.default_rng(0).permutation(count)


@dataclass(frozen=True)
class Tuning:
    """How thoroughly an index is searched.

    Attributes:
        width: FAISS's `nprobe` or `efSearch`, or 0 if the index has neither.
        refine: 0 if FAISS's scores are exact. Otherwise a search fetches `refine` times k candidates, and scores them
            again with the exact vectors.
        recall: The share of the ten true nearest neighbours that a search finds.
    """

    width: int = 0
    refine: int = 0
    recall: float = 1.0


class FaissIndex:
    """A FAISS index with the exact `vectors` behind it. Many threads may search it at once."""

    def __init__(self, index: Any, vectors: np.ndarray, tuning: Tuning) -> None:
        self.index, self.vectors, self.tuning = index, vectors, tuning
        self._ivf = faiss.try_extract_index_ivf(index)
        self._on_gpu: Any = None
        self._gpu_lock = threading.Lock()  # FAISS allows one thread at a time on a GPU.
        if tuning.width:
            faiss.ParameterSpace().set_index_parameter(index, "nprobe" if self._ivf else "efSearch", tuning.width)

    @classmethod
    def tuned(cls, index: Any, vectors: np.ndarray, left_out: np.ndarray, preset: str) -> Self:
        """Search more and more thoroughly, with stored vectors as queries, until the recall is reached.

        Each round takes whichever gains more: a wider search, or more refinement.
        """
        if isinstance(index, faiss.IndexFlat):
            return cls(index, vectors, Tuning())
        indexed = np.delete(np.arange(len(vectors)), left_out)
        own = indexed[_shuffled(len(indexed))[-_TUNING_QUERIES:]]
        queries = vectors[own]
        # Each query finds its own vector, which is too easy to count. So one more result is fetched.
        k = min(_TUNING_K + 1, len(indexed))
        true_scores, _ = nearest(queries, vectors[indexed] if len(left_out) else vectors, k)

        def measured(tuning: Tuning) -> Tuning:
            scores, positions = cls(index, vectors, tuning).search(queries, k)
            # Results are compared by score and not by position, so that a tie counts as found.
            hits = (scores >= true_scores[:, -1:] - 1e-5) & (positions >= 0) & (positions != own[:, None])
            return replace(tuning, recall=float(np.minimum(hits.sum(1), k - 1).mean() / (k - 1)) if k > 1 else 1.0)

        scores, positions = index.search(queries, 1)
        exact_scores = cls(index, vectors, Tuning())._cosines(queries, positions)
        has_exact_scores = np.allclose(scores[positions >= 0], exact_scores[positions >= 0], atol=2e-6, rtol=0)
        narrowest, widest = _widths_of(index)
        tuning = measured(Tuning(narrowest, refine=0 if has_exact_scores else 1))
        while tuning.recall < _TUNING_RECALL:
            steps = []
            if tuning.width < widest:
                steps.append(replace(tuning, width=min(tuning.width + max(1, tuning.width // 2), widest)))
            if 0 < tuning.refine < _MAX_REFINE:
                steps.append(replace(tuning, refine=2 * tuning.refine))
            if not steps:
                break
            tuning = max(map(measured, steps), key=lambda step: step.recall)
        if tuning.recall < _TARGET_RECALL:
            warn(
                f"The preset {preset} finds only {tuning.recall:.0%} of the true neighbours. "
                "Choose another with `kspd index rebuild --preset`."
            )
        return cls(index, vectors, tuning)

    @property
    def is_exact(self) -> bool:
        return not self.tuning.width and not self.tuning.refine

    @property
    def has_gpu_form(self) -> bool:
        """FAISS does not refuse the other kinds on a GPU. It silently makes a second copy of them on the CPU."""
        kinds = faiss.IndexFlat, faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer, faiss.IndexIVFPQ
        return isinstance(self.index, kinds) and self.tuning.width <= _MAX_K_ON_GPU

    @property
    def is_on_gpu(self) -> bool:
        return self._on_gpu is not None

    def _fits_on(self, gpu: int) -> bool:
        """On a full GPU, FAISS aborts the process while it starts, and raises nothing."""
        try:
            free, _ = torch.cuda.mem_get_info(gpu)
        except RuntimeError:
            return False
        return free > _SCRATCH_BYTES + _HANDLES_BYTES + 2 * self.index.ntotal * (self.index.code_size + 8)

    def copy_to(self, device: torch.device) -> None:
        """Run unfiltered searches on `device` from now on, if FAISS can."""
        if device.type != "cuda" or not self.has_gpu_form:
            return
        gpu = torch.cuda.current_device() if device.index is None else device.index
        if gpu >= count_gpus() or not self._fits_on(gpu):
            return
        try:
            self._resources = faiss.StandardGpuResources()
            self._resources.setTempMemory(_SCRATCH_BYTES)
            options = faiss.GpuClonerOptions()
            # A product quantiser's lookup tables for 64 codes fit in shared memory only in fp16. The
            # lost precision does little harm, since its candidates are scored again exactly.
            options.useFloat16 = isinstance(self.index, faiss.IndexIVFPQ)
            self._on_gpu = faiss.index_cpu_to_gpu(self._resources, gpu, self.index, options)
        except RuntimeError:  # FAISS supports only some code sizes on a GPU, or memory is short.
            self._on_gpu = None

    def search(self, queries: np.ndarray, k: int, allowed: np.ndarray | None = None) -> Nearest:
        """Return up to `k` neighbours of each query, with exact cosines, among the vectors that a mask allows."""
        return self.refined(queries, self.candidates(queries, k * max(1, self.tuning.refine), allowed), k)

    def refined(self, queries: np.ndarray, candidates: Nearest, k: int) -> Nearest:
        _, positions = candidates
        return merge([(self._cosines(queries, positions), positions)], k) if self.tuning.refine else candidates

    def candidates(self, queries: np.ndarray, depth: int, allowed: np.ndarray | None, wider: float = 1) -> Nearest:
        """Return FAISS's own results, from `wider` times as many lists as usual. A graph widens with the depth.

        Unless it `can_skip`, what is not allowed is only dropped from them.
        """
        depth, width = min(depth, self.index.ntotal), self.tuning.width * wider
        if allowed is not None and self.can_skip:
            return self._search_lists(queries, depth, width, allowed)
        if self._on_gpu and wider == 1 and depth <= _MAX_K_ON_GPU:
            with self._gpu_lock:
                scores, positions = self._on_gpu.search(queries, depth)
        else:
            parameters = faiss.SearchParametersIVF(nprobe=math.ceil(width)) if self.can_skip else None
            scores, positions = self.index.search(queries, depth, params=parameters)
        if allowed is None:
            return scores, positions
        return merge([(scores, np.where(allowed[positions], positions, -1))], depth)

    @functools.cached_property
    def can_skip(self) -> bool:
        """Whether it is a plain IVF. A graph that has to skip a cluster misses much of what lies beyond."""
        kinds = faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer, faiss.IndexIVFPQ
        return type(self.index) in kinds and isinstance(faiss.downcast_index(self.index.quantizer), faiss.IndexFlat)

    @functools.cached_property
    def _centroids(self) -> np.ndarray:
        return self.index.quantizer.reconstruct_n(0, self.index.nlist)

    @functools.cached_property
    def _lists(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions of the vectors, list by list, and the size of each list."""
        lists = self.index.invlists
        sizes = [lists.list_size(number) for number in range(self.index.nlist)]
        members = [faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in enumerate(sizes) if size]
        return np.concatenate(members), np.array(sizes)

    def _search_lists(self, queries: np.ndarray, depth: int, width: float, allowed: np.ndarray) -> Nearest:
        """Choose an IVF's lists here. FAISS would spend its probes on those that a removed class has left empty."""
        members, sizes = self._lists
        starts, shares = np.cumsum(sizes) - sizes, np.zeros(len(sizes))
        shares[sizes > 0] = np.add.reduceat(allowed[members], starts[sizes > 0], dtype=np.int32) / sizes[sizes > 0]
        useful = np.flatnonzero(shares)
        most = math.ceil(4 * width / shares[useful].mean())
        list_scores, nearest_lists = nearest(queries, self._centroids[useful], most)
        lists = useful[nearest_lists]
        lists[np.cumsum(shares[lists], 1) - shares[lists] / 2 > width] = -1

        scores, positions = np.empty((len(queries), depth), np.float32), np.empty((len(queries), depth), np.int64)
        bits = np.packbits(allowed, bitorder="little")
        selector = faiss.IDSelectorBitmap(bits)
        parameters = faiss.SearchParametersIVF(sel=selector, nprobe=lists.shape[1])
        query_values, *arrays = map(faiss.swig_ptr, (queries, lists, list_scores, scores, positions))
        self.index.search_preassigned_c(len(queries), query_values, depth, *arrays, False, parameters)
        return scores, positions

    def _cosines(self, queries: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return each query's exact cosine with its candidates, without copying a vector. The position -1 gets -inf."""
        cosines = np.empty(positions.shape, np.float32)
        pointers = map(faiss.swig_ptr, (cosines, queries, self.vectors, positions))
        faiss.fvec_inner_products_by_idx(*pointers, queries.shape[1], *positions.shape)
        return cosines


def _widths_of(index: Any) -> tuple[int, int]:
    """Return the range of `Tuning.width` to try."""
    if ivf := faiss.try_extract_index_ivf(index):
        return 1, ivf.nlist
    try:  # Setting it is the way to learn whether the index has a graph somewhere inside.
        faiss.ParameterSpace().set_index_parameter(index, "efSearch", _MIN_EF_SEARCH)
    except RuntimeError:
        return 0, 0
    return _MIN_EF_SEARCH, _MAX_EF_SEARCH
