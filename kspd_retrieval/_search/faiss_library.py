"""FAISS, loaded so that it can share a process with torch. The rest of the package takes it from here."""

import functools
import os
import subprocess
import sys
from typing import Any

import torch

_ASK_FOR_GPUS = "import faiss; print(faiss.get_num_gpus())"


def _imported() -> Any:
    import faiss

    return faiss


def _load(platform: str) -> Any:
    """On macOS each of the two brings an OpenMP runtime, and they crash unless FAISS's keeps to one thread."""
    if platform != "darwin":
        return _imported()
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    torch.get_num_threads()  # A runtime reads the environment when it is first called.
    before = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        library = _imported()
        library.omp_get_max_threads()
    finally:
        del os.environ["OMP_NUM_THREADS"]
        os.environ.update({} if before is None else {"OMP_NUM_THREADS": before})
    return library


faiss = _load(sys.platform)


@functools.cache
def count_gpus() -> int:
    """Those that FAISS can use. Another process is asked, since FAISS aborts the one that meets a driver too old."""
    answer = subprocess.run([sys.executable, "-c", _ASK_FOR_GPUS], capture_output=True, text=True, check=False)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0
