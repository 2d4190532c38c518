"""This process's share of the machine's cores."""

import os
from collections.abc import Mapping
from typing import Any

import torch


def cpu_capabilities() -> Mapping[str, Any]:
    """The processor's name and its instructions, or nothing under a torch too old to tell."""
    return getattr(torch.cpu, "get_capabilities", dict)()


def local_processes() -> int:
    """How many processes of this job run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of_cores() -> int:
    return max(1, _allowed_cores() // local_processes())


def use_every_core() -> None:
    """Undo the launcher's OMP_NUM_THREADS=1, which it sets even for a single process. Any other number stands."""
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ  # The launcher always sets it.
    if launched and os.environ.get("OMP_NUM_THREADS") == "1" and "MKL_NUM_THREADS" not in os.environ:
        import psutil

        # As in torch's own default, a core counts once, however many threads it runs.
        cores = min(_allowed_cores(), psutil.cpu_count(logical=False) or _allowed_cores())
        threads = max(1, cores // local_processes())
        os.environ["OMP_NUM_THREADS"] = str(threads)  # For FAISS and scikit-learn, which load later.
        torch.set_num_threads(threads)
