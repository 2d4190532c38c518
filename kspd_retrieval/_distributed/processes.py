"""This process's device, and its place among those that `accelerate launch` started."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._errors import KSPDError

T = TypeVar("T")
# The others wait while the main process builds a large snapshot or writes a report.
_PATIENCE = timedelta(hours=6)


def _device(name: str | torch.device | None) -> torch.device:
    if name is None:
        forced = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        found = None if forced else torch.accelerator.current_accelerator(check_available=True)
        return found or torch.device("cpu")
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().splitlines()[0].split(". ")[0]
        raise KSPDError(f"Cannot use the device {name!r}: {cause}. Give cpu, cuda, cuda:N or mps.") from error
    return torch.device(name)


@functools.cache
def _among_hosts(world: object) -> Any:
    """A group for what lies on the CPU. Sent through NCCL, it would wait for all the work that a GPU has queued."""
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def leave_group() -> None:
    """Every process must call this, as its last exchange with the others."""
    if dist.is_available() and dist.is_initialized():
        _among_hosts.cache_clear()
        dist.destroy_process_group()


@dataclass(frozen=True)
class Processes:
    """Every process must call the methods that exchange values, in the same order."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def single(cls, device: str | torch.device | None = None) -> Self:
        return cls(_device(device))

    @classmethod
    def launched(cls, device: str | torch.device | None = None) -> Self:
        alone = cls.single(device)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return alone
        from accelerate import PartialState

        state = PartialState(cpu=alone.device.type == "cpu", timeout=_PATIENCE)
        return cls(
            alone.device if alone.device.type == "cpu" else state.device, state.process_index, state.num_processes
        )

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def padded(self, batch: Sequence[T]) -> list[T]:
        """The batch, with its last item repeated until the processes can share it evenly."""
        return list(batch) + list(batch[-1:]) * (-len(batch) % self.count)

    def share(self, size: int) -> slice:
        """This process's rows in a batch of `size` items, once that is padded."""
        each = -(-size // self.count)
        return slice(self.rank * each, (self.rank + 1) * each)

    def share_of(self, batch: Sequence[T]) -> list[T]:
        return self.padded(batch)[self.share(len(batch))]

    def gather(self, x: Tensor) -> Tensor:
        """Tensors of one shape, joined in the order of the ranks. It carries no gradient."""
        if self.count == 1:
            return x
        parts = [x.new_empty(x.shape) for _ in range(self.count)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    def gather_lists(self, items: list[T]) -> list[T]:
        if self.count == 1:
            return items
        parts: list[Any] = [None] * self.count
        dist.all_gather_object(parts, items, _among_hosts(dist.group.WORLD))
        return [item for part in parts for item in part]

    def total(self, x: Tensor) -> Tensor:
        """The sum over the processes, in place."""
        if self.count > 1:
            dist.all_reduce(x)
        return x

    def any(self, flag: bool) -> bool:
        """Whether the flag is set in any process."""
        if self.count == 1:
            return flag
        dist.all_reduce(raised := torch.tensor(int(flag)), group=_among_hosts(dist.group.WORLD))
        return bool(raised)

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes."""
        if self.count > 1 and tensors:
            means = self.total(torch.cat([tensor.flatten() for tensor in tensors])) / self.count
            for tensor, mean in zip(tensors, means.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` in the main process. Every process gets its result, or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = work()
            except (KSPDError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, 0, _among_hosts(dist.group.WORLD))
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @torch.no_grad()
    def copy_from_main(self, module: nn.Module) -> None:
        """Give every process the main one's weights. Two machines need not round alike in fitting them."""
        if self.count > 1:
            for tensor in (*module.parameters(), *module.buffers()):
                copy = tensor.detach().contiguous()
                dist.broadcast(copy, 0)
                tensor.copy_(copy)
