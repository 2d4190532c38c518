"""Choosing this process's device, and exchanging values with the job's other processes."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import KSPDError
from .cores import local_processes
from .devices import device_for, interface_towards

T = TypeVar("T")
# This is long because the others wait while the main process builds an index or writes a report.
_TIMEOUT = timedelta(hours=6)


@functools.cache
def _cpu_group(world: object) -> Any:
    """The process group for exchanging values that are on the CPU.

    Sent through NCCL, they would wait for all the work that a GPU has queued. `world` is only the
    cache's key, so that a new default group gets a new CPU group.
    """
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)


def leave_group() -> None:
    """Shut down the process groups. Every process must call this after its last exchange."""
    if dist.is_available() and dist.is_initialized():
        _cpu_group.cache_clear()
        dist.destroy_process_group()


@dataclass(frozen=True)
class Processes:
    """The processes that `accelerate launch` started, as one of them sees them.

    Every process must call the methods that exchange values, and in the same order. With a single
    process, those methods exchange nothing.

    Attributes:
        device: This process's device.
        rank: This process's number. The main process has the rank 0.
        count: The number of processes on all machines.
    """

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def single(cls, device: str | torch.device | None = None) -> Self:
        """This process alone, even if the launcher started others."""
        return cls(device_for(device))

    @classmethod
    def launched(cls, device: str | torch.device | None = None, needs_gpu: bool = False) -> Self:
        """All the processes that the launcher started, or this one alone. `needs_gpu` is as for `device_for`."""
        count = int(os.environ.get("WORLD_SIZE", 1))
        first = device_for(device, needs_gpu or count > 1, int(os.environ.get("LOCAL_RANK", 0)) if count > 1 else None)
        if count == 1:
            return cls(first)
        from accelerate import PartialState

        if count > local_processes() and (interface := interface_towards(os.environ.get("MASTER_ADDR", ""))):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        on_cpu = first.type == "cpu"
        state = PartialState(cpu=on_cpu, timeout=_TIMEOUT)
        own_device = first if on_cpu else state.device
        return cls(own_device, state.process_index, state.num_processes)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def padded(self, batch: Sequence[T]) -> list[T]:
        """The batch, with its last item repeated until the processes can share it evenly."""
        missing = -len(batch) % self.count
        return list(batch) + list(batch[-1:]) * missing

    def share(self, size: int) -> slice:
        """This process's rows in a batch of `size` items, once that is padded."""
        each = math.ceil(size / self.count)
        return slice(self.rank * each, (self.rank + 1) * each)

    def share_of(self, batch: Sequence[T]) -> list[T]:
        """This process's items of the padded batch."""
        return self.padded(batch)[self.share(len(batch))]

    def gather(self, x: Tensor) -> Tensor:
        """Concatenate every process's `x`, all of one shape, by rank. No gradient is exchanged."""
        if self.count == 1:
            return x
        parts = [x.new_empty(x.shape) for _ in range(self.count)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    def gather_lists(self, items: list[T]) -> list[T]:
        """Concatenate every process's list, by rank."""
        if self.count == 1:
            return items
        parts: list[Any] = [None] * self.count
        dist.all_gather_object(parts, items, _cpu_group(dist.group.WORLD))
        return [item for part in parts for item in part]

    def total(self, x: Tensor) -> Tensor:
        """Sum `x` over the processes, in place, and return it."""
        if self.count > 1:
            dist.all_reduce(x)
        return x

    def any(self, flag: bool) -> bool:
        """Whether the flag is set in any process."""
        if self.count == 1:
            return flag
        flags_set = torch.tensor(int(flag))
        dist.all_reduce(flags_set, group=_cpu_group(dist.group.WORLD))
        return bool(flags_set)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes."""
        if self.count > 1 and tensors:
            means = self.total(torch.cat([tensor.flatten() for tensor in tensors])) / self.count
            sizes = [tensor.numel() for tensor in tensors]
            for tensor, mean in zip(tensors, means.split(sizes), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def from_main(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work` in the main process only, and return its result in every process.

        If it raises a KSPDError or an OSError, every process raises that error.
        """
        if self.count == 1:
            return work(*arguments)
        result = failure = None
        if self.is_main:
            try:
                result = work(*arguments)
            except (KSPDError, OSError) as error:
                failure = error
        message: list[Any] = [result, failure]
        dist.broadcast_object_list(message, 0, _cpu_group(dist.group.WORLD))
        shared_result, shared_failure = message
        if shared_failure is not None:
            raise shared_failure
        return shared_result

    @torch.no_grad()
    def copy_from_main(self, module: nn.Module) -> None:
        """Copy the main process's weights to all, since machines may round a fit differently."""
        if self.count > 1:
            for tensor in (*module.parameters(), *module.buffers()):
                copy = tensor.detach().contiguous()
                dist.broadcast(copy, 0)
                tensor.copy_(copy)
