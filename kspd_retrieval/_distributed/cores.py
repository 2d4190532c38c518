"""Dividing a machine's CPU cores among the processes of one job."""

import functools
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def cpu_capabilities() -> Mapping[str, Any]:
    """The processor's name and instruction sets. It is empty if torch is too old to report them."""
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {}


def local_processes() -> int:
    """How many processes of this job run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@functools.cache
def _quota(cgroups: Path = Path("/sys/fs/cgroup")) -> int | None:
    """A container's limit on CPU time, in cores, under either version of cgroups. It still sees every core."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # With no limit, the first number is "max" or -1.
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return None


def _allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota() or cores)


def share_of_cores() -> int:
    """How many logical cores this process should use."""
    return max(1, _allowed_cores() // local_processes())


def use_every_core() -> None:
    """Give this process its share of the cores, where the launcher limited it to one thread.

    `accelerate launch` sets OMP_NUM_THREADS=1 even for a single process. Any other value is the
    user's choice and is kept, as is the value 1 if MKL_NUM_THREADS is set too. With no value, torch
    would take every core of a container's host.
    """
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ  # The launcher always sets it.
    has_one_thread = os.environ.get("OMP_NUM_THREADS") == "1"
    ignores_quota = "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > _allowed_cores()
    if (ignores_quota or (launched and has_one_thread)) and "MKL_NUM_THREADS" not in os.environ:
        import psutil

        # Count physical cores, as torch does by default.
        cores = min(_allowed_cores(), psutil.cpu_count(logical=False) or _allowed_cores())
        threads = max(1, cores // local_processes())
        # FAISS and scikit-learn load later, and read this variable then.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        torch.set_num_threads(threads)
