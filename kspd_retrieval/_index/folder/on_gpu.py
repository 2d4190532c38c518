"""Copies a snapshot's FAISS index to one GPU, and searches it there."""

import threading
from typing import Any, Self

import numpy as np
import torch

from ..._search.faiss_library import count_gpus, faiss
from ..._search.neighbours import Found

MAX_K = 2048  # On a GPU, FAISS allows no larger k or nprobe.
_SCRATCH_BYTES = 2**28  # By default FAISS takes up to 1.5 GB, which the model may need.


def has_gpu_form(index: Any) -> bool:
    """Return whether FAISS can search this index, an `IndexIDMap`, on a GPU.

    FAISS does not refuse the other kinds. It silently makes a second copy of them on the CPU.
    """
    inner = faiss.downcast_index(index.index)
    kinds = faiss.IndexFlat, faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer, faiss.IndexIVFPQ
    return isinstance(inner, kinds) and getattr(inner, "nprobe", 1) <= MAX_K


class GpuCopy:
    """A FAISS index on a GPU. FAISS allows one thread at a time there, so searches take a lock."""

    def __init__(self, index: Any, gpu: int) -> None:
        self._lock = threading.Lock()
        self._resources = faiss.StandardGpuResources()
        self._resources.setTempMemory(_SCRATCH_BYTES)
        options = faiss.GpuClonerOptions()
        # A product quantiser's lookup tables for 64 codes fit in shared memory only in fp16. The
        # lost precision does little harm, since its candidates are scored again exactly.
        options.useFloat16 = isinstance(faiss.downcast_index(index.index), faiss.IndexIVFPQ)
        self._index = faiss.index_cpu_to_gpu(self._resources, gpu, index, options)

    @classmethod
    def of(cls, index: Any, device: torch.device) -> Self | None:
        """Return the index's copy on `device`, or None if the search must stay on the CPU."""
        if device.type != "cuda" or not has_gpu_form(index):
            return None
        gpu = torch.cuda.current_device() if device.index is None else device.index
        try:
            if gpu >= count_gpus():
                return None
            return cls(index, gpu)
        except RuntimeError:  # FAISS supports only some code sizes on a GPU, or memory is short.
            return None

    def search(self, queries: np.ndarray, k: int) -> Found:
        with self._lock:
            return self._index.search(queries, k)
