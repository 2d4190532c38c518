"""Spreading a batch of matrices over the CPU's cores.

torch decomposes a batch one matrix after another, and LAPACK's own threads gain little at these sizes.
One matrix on each core is several times as fast, and keeps every temporary in that core's cache.
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

_VALUES_IN_A_TASK = 2**18

# Both settings are local to the calling thread; torch.set_num_threads would change the user's process.
_TORCH = ctypes.CDLL(torch._C.__file__)
_THREAD_LIMITERS = [
    getattr(_TORCH, name) for name in ("omp_set_num_threads", "MKL_Set_Num_Threads_Local") if hasattr(_TORCH, name)
]


def _use_one_core() -> None:
    torch.get_num_threads()  # torch sets a new thread's count on first use, which would undo ours.
    for limit in _THREAD_LIMITERS:
        limit(1)


def over_batch(work: Callable[..., None], *tensors: Tensor) -> None:
    """Call `work` on matching slices of the tensors' first axis. It writes its results in place.

    The first tensor is (B, d, d), and sets the size of a slice. `work` runs outside autograd and autocast.
    """
    batch, d, _ = tensors[0].shape
    device = tensors[0].device.type
    inference = torch.is_inference_mode_enabled()

    def run(*slices: Tensor) -> None:
        with torch.inference_mode(inference), torch.no_grad(), torch.autocast(device, enabled=False):
            work(*slices)

    step = max(1, _VALUES_IN_A_TASK // d**2)
    threads = torch.get_num_threads()
    if device != "cpu" or batch * d**2 < _VALUES_IN_A_TASK // 4:
        return run(*tensors)
    step = min(step, max(1, batch // (4 * threads)))
    # A pool for each call holds no state: it follows the user's thread count, and survives a fork.
    with ThreadPoolExecutor(threads, initializer=_use_one_core) as pool:
        list(pool.map(run, *(tensor.detach().split(step) for tensor in tensors)))
