"""Copying tensors between the CPU and a GPU without making either wait for the other.

Only CUDA gets such copies. On MPS, a non-blocking copy can read memory that has been freed.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` from the CPU to `device`."""
    if device.type == "cuda":
        return x.pin_memory().to(device, non_blocking=True)
    return x.to(device)


class Arriving(Generic[K]):
    """Starts copying tensors to the CPU. The GPU can be given more work before `wait` is called."""

    def __init__(self, tensors: Mapping[K, Tensor]) -> None:
        self._copies = {name: x.to("cpu", non_blocking=x.is_cuda) for name, x in tensors.items()}
        gpus = {x.device for x in tensors.values() if x.is_cuda}
        self._done = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait(self) -> dict[K, Tensor]:
        """Wait for the copies to finish, and return them."""
        if not self._done:
            return self._copies
        for event in self._done:
            event.synchronize()
        # The copies are in pinned memory, which is scarce, so they are moved out of it.
        return {name: x.clone() for name, x in self._copies.items()}
