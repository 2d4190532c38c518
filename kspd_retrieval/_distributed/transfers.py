"""Copies between the host and a GPU that make neither wait for the other.

Only CUDA gets them. On MPS a copy that does not block can read memory that has been freed.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

K = TypeVar("K")


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x` is on the CPU."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


class Arriving(Generic[K]):
    """Tensors on their way to the CPU. The device goes on with whatever it is given meanwhile."""

    def __init__(self, tensors: Mapping[K, Tensor]) -> None:
        self._copies = {name: x.to("cpu", non_blocking=x.is_cuda) for name, x in tensors.items()}
        gpus = {x.device for x in tensors.values() if x.is_cuda}
        self._done = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def wait(self) -> dict[K, Tensor]:
        if not self._done:
            return self._copies
        for event in self._done:
            event.synchronize()
        return {name: x.clone() for name, x in self._copies.items()}  # Out of pinned memory, which is scarce.
