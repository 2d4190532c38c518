"""Computing the frozen part of a model once for each view."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._console import warn
from .._data import Batch, View
from .._distributed import Processes, local_processes, to_device
from .._models import Name, Tensors
from .runner import Runner

_IN_MEMORY = 2**27
_SHARE_OF_DISK = 0.8
_VIEWS_WITHOUT_BACKBONE = 64  # In a batch on the CPU.


def _channels_last(tensor: Tensor) -> Tensor:
    """A map is stored in the order in which the backbone wants it back."""
    return tensor.movedim(1, -1)


class Cache:
    """Named tensors for each view, in memory while small and then in a temporary file, which no kill leaves behind.

    Each process stores its own share, and `get` joins them.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[View, int | None] = {}  # None where another process holds the view.
        self._problems: dict[View, str] = {}
        self._layout: Tensors = {}

    def __contains__(self, view: View) -> bool:
        return view in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def put(self, views: Sequence[View], share: Batch) -> None:
        """Store a batch of new views, of which this process holds `share`."""
        tensors = {name: _channels_last(tensor).contiguous() for name, tensor in share.tensors.items()}
        self._layout = {name: torch.empty_like(tensor[0], device="meta") for name, tensor in tensors.items()}
        rows = torch.cat([tensor.flatten(1).view(torch.uint8) for tensor in tensors.values()], 1).cpu().numpy()
        self._offsets |= dict.fromkeys(views)
        for view, row in zip(views[self._processes.share(len(views))], rows, strict=False):
            self._offsets[view] = self._file.seek(0, 2)
            self._file.write(row.data)
        problems = self._processes.gather_lists(share.problems)
        self._problems |= {view: problem for view, problem in zip(views, problems, strict=False) if problem}

    def get(self, views: Sequence[View]) -> Batch:
        """This process's share of a batch, on its device."""
        sizes = [like.nbytes for like in self._layout.values()]
        padded = self._processes.padded(views)
        rows = torch.zeros(len(padded), sum(sizes), dtype=torch.uint8)
        for row, view in zip(rows.numpy(), padded, strict=True):
            if (offset := self._offsets[view]) is not None:
                self._file.seek(offset)
                self._file.readinto(row)
        mine = self._processes.share(len(views))
        parts = self._processes.total(to_device(rows, self._processes.device))[mine].split(sizes, 1)
        tensors = {
            name: part.contiguous().view(like.dtype).view(len(part), *like.shape).movedim(-1, 1)
            for (name, like), part in zip(self._layout.items(), parts, strict=True)
        }
        return Batch(tensors, [self._problems.get(view) for view in padded[mine]])


class CachedSource:
    """A batch source of the outputs `names` of a runner, each computed once. It takes no random crops."""

    def __init__(self, runner: Runner, names: Sequence[Name], cache: Cache, planned_bytes: int) -> None:
        self._runner, self._names, self._cache = runner, names, cache
        self.planned_bytes = planned_bytes

    def prepare(self, views: Sequence[View]) -> None:
        if missing := [view for view in dict.fromkeys(views) if view not in self._cache]:
            for batch, share in self._runner.shares(missing, self._names, "Caching"):
                self._cache.put(batch, share)

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        return map(self._cache.get, batches)


def cached(runner: Runner, names: Sequence[Name], cache: Cache, views: int) -> Runner:
    """A runner that starts from the stored outputs `names`, or `runner` itself if so many `views` fit on no disk.

    Models that give the same outputs can share one `cache`.
    """
    processes, folder = runner.processes, tempfile.gettempdir()
    view_bytes = sum(tensor.nbytes for tensor in runner.encode(runner.blank(1), names).values())
    needed = (views - len(cache)) * view_bytes // processes.count
    if isinstance(runner.source, CachedSource):  # That cache is still to be filled too.
        needed += runner.source.planned_bytes
    fits = needed <= _IN_MEMORY or needed * local_processes() < _SHARE_OF_DISK * shutil.disk_usage(folder).free
    if not all(processes.gather_lists([fits])):
        warn(
            f"A cache would need {needed * local_processes() / 1e9:,.1f} GB, more than {folder} can spare, so the "
            "frozen layers run in every epoch. To save that time, set TMPDIR to a larger disk."
        )
        return runner
    batch_size = runner.batch_size if "front" in names else max(runner.batch_size, _VIEWS_WITHOUT_BACKBONE)
    return runner.reading(CachedSource(runner, names, cache, needed), batch_size)
