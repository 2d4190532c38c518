"""Spreads a batch of matrices over the CPU's cores.

torch decomposes a batch one matrix after another, and LAPACK's own threads gain little at these
sizes. Giving each core its own matrix is several times as fast, and keeps every temporary tensor in
that core's cache.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_VALUES_IN_A_TASK = 2**18

# These C functions limit only the calling thread. `torch.set_num_threads` would change the whole
# process, which is the user's.
_TORCH = ctypes.CDLL(torch._C.__file__)
_LIMITER_NAMES = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
_THREAD_LIMITERS = [getattr(_TORCH, name) for name in _LIMITER_NAMES if hasattr(_TORCH, name)]


def _use_one_core() -> None:
    # torch sets a new thread's limit on first use. Trigger that now, or it would undo ours.
    torch.get_num_threads()
    for limit in _THREAD_LIMITERS:
        limit(1)


def over_batch(work: Callable[..., None], *tensors: Tensor) -> None:
    """Call `work` on matching slices of the tensors' first axis, in parallel on the CPU.

    Args:
        work: Takes one slice of each tensor, and writes its results into some of them. It runs
            without autograd and without autocast.
        tensors: The first is (B, d, d), and its size decides how large a slice is.
    """
    batch, d, _ = tensors[0].shape
    device = tensors[0].device.type
    inference = torch.is_inference_mode_enabled()

    def run(*slices: Tensor) -> None:
        with torch.inference_mode(inference), torch.no_grad(), torch.autocast(device, enabled=False):
            work(*slices)

    if device != "cpu" or batch * d**2 < _VALUES_IN_A_TASK // 4:
        run(*tensors)
        return

    # A slice should fit in a core's cache, and each thread should get at least four slices.
    threads = torch.get_num_threads()
    slice_size = max(1, min(_VALUES_IN_A_TASK // d**2, batch // (4 * threads)))
    sliced = [tensor.detach().split(slice_size) for tensor in tensors]
    # Each call creates its own threads, so it follows the user's thread count and survives a fork.
    with ThreadPoolExecutor(threads, initializer=_use_one_core) as pool:
        list(pool.map(run, *sliced))
