"""A snapshot's copy on one GPU."""

import threading
from typing import Any, Self

import numpy as np
import torch

from ..._search.faiss_library import count_gpus, faiss
from ..._search.neighbours import Found

MAX_K = 2048
_SCRATCH_BYTES = 2**28  # FAISS would take up to 1.5 GB, which the model may need.


def has_gpu_form(index: Any) -> bool:
    """FAISS clones any other kind without a word, into a second copy on the CPU."""
    inner = faiss.downcast_index(index.index)
    kinds = faiss.IndexFlat, faiss.IndexIVFFlat, faiss.IndexIVFScalarQuantizer, faiss.IndexIVFPQ
    return isinstance(inner, kinds) and getattr(inner, "nprobe", 1) <= MAX_K


class GpuCopy:
    """It serves one thread at a time."""

    def __init__(self, index: Any, gpu: int) -> None:
        self._resources, self._lock = faiss.StandardGpuResources(), threading.Lock()
        self._resources.setTempMemory(_SCRATCH_BYTES)
        options = faiss.GpuClonerOptions()
        # A product quantiser's tables for 64 codes fit shared memory only in fp16. Its scores are refined anyway.
        options.useFloat16 = isinstance(faiss.downcast_index(index.index), faiss.IndexIVFPQ)
        self._index = faiss.index_cpu_to_gpu(self._resources, gpu, index, options)

    @classmethod
    def of(cls, index: Any, device: torch.device) -> Self | None:
        """None where the search stays on the CPU."""
        if device.type != "cuda" or not has_gpu_form(index):
            return None
        gpu = torch.cuda.current_device() if device.index is None else device.index
        try:
            return cls(index, gpu) if gpu < count_gpus() else None
        except RuntimeError:  # Not every size of code has a GPU form, and memory may be short.
            return None

    def search(self, queries: np.ndarray, k: int) -> Found:
        with self._lock:
            return self._index.search(queries, k)
