"""Measures time and peak memory. Peers take turns, so that changes in the machine's speed affect all alike."""

import ctypes
import math
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

Work = Callable[[], object]


def seconds(work: Work, device: torch.device | None = None) -> float:
    wait = torch.accelerator.synchronize if device is not None and device.type != "cpu" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def interleaved(
    peers: Mapping[str, Work], rounds: int, device: torch.device | None = None, rest: float = 0
) -> dict[str, float]:
    """Each peer's median time in seconds. A `rest` before each turn lets the last peer's threads stop spinning."""

    def turn(work: Work) -> float:
        time.sleep(rest)
        return seconds(work, device)

    times = [list(map(turn, peers.values())) for _ in range(rounds)]
    return dict(zip(peers, map(statistics.median, zip(*times, strict=True)), strict=True))


def _resident(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_megabytes(work: Work, device: torch.device | None = None) -> float:
    """Return the memory that `work` adds at its peak. On the CPU that is resident memory, which only Linux reports."""
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    if sys.platform != "linux":
        work()
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table. Each row is printed as soon as it is computed."""
    print("\n| " + " | ".join(header) + " |\n|" + " --- |" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
