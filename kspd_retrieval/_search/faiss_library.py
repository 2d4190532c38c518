"""Imports FAISS so that it can share a process with torch. Other modules import it from here."""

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
    """Import FAISS, and on macOS limit it to one thread.

    There, torch and FAISS each bring an OpenMP runtime, and they crash if FAISS's starts threads.
    """
    if platform != "darwin":
        return _imported()
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    # A runtime reads OMP_NUM_THREADS when it is first called, so call torch's before changing it.
    torch.get_num_threads()
    before = os.environ.get("OMP_NUM_THREADS")
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        library = _imported()
        library.omp_get_max_threads()
    finally:
        if before is None:
            del os.environ["OMP_NUM_THREADS"]
        else:
            os.environ["OMP_NUM_THREADS"] = before
    return library


faiss = _load(sys.platform)


@functools.cache
def count_gpus() -> int:
    """Return the number of GPUs that FAISS can use.

    A subprocess asks, because FAISS aborts the whole process if the driver is too old.
    """
    command = [sys.executable, "-c", _ASK_FOR_GPUS]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0
