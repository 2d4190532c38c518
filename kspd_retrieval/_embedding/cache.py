"""Computing the frozen part of a model once for each view."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from .._console import progress
from .._distributed import Processes
from .._errors import KSPDError
from .._models import Cut, PooledNet
from .feed import Feed, Inputs, View

_IN_MEMORY = 2**30


class Cache:
    """Tensors for each view, in memory while small and then in a temporary file, which no kill leaves behind.

    Each process stores its own share, and `get` joins them.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[View, int | None] = {}
        self._layout: list[Tensor] = []

    def __contains__(self, view: View) -> bool:
        return view in self._offsets

    def put(self, views: Sequence[View], share: list[Tensor], still_to_come: int = 0) -> None:
        """Store a batch, of which this process holds `share`."""
        self._layout = [torch.empty_like(tensor[0], device="meta") for tensor in share]
        needed = still_to_come // self._processes.count * sum(like.nbytes for like in self._layout)
        if needed > _IN_MEMORY and needed > shutil.disk_usage(folder := tempfile.gettempdir()).free:
            raise KSPDError(
                f"The cache needs {needed / 1e9:.0f} GB more than {folder} can hold. Set TMPDIR to a larger "
                "disk, or set train.cache=false."
            )
        rows = torch.cat([tensor.contiguous().view(len(tensor), -1).view(torch.uint8) for tensor in share], 1).cpu()
        mine = range(len(views))[self._processes.share(len(views))]
        for i, view in enumerate(views):
            if view not in self._offsets:
                self._offsets[view] = self._file.seek(0, 2) if i in mine else None
                if i in mine:
                    self._file.write(rows[i - mine.start].numpy().data)

    def get(self, views: Sequence[View]) -> list[Tensor]:
        """The whole batch, on every process."""
        sizes = [like.nbytes for like in self._layout]
        rows = torch.zeros(len(views), sum(sizes), dtype=torch.uint8)
        for row, view in zip(rows.numpy(), views, strict=True):
            if (offset := self._offsets[view]) is not None:
                self._file.seek(offset)
                self._file.readinto(row)
        parts = self._processes.total(rows.to(self._processes.device)).split(sizes, 1)
        return [
            part.contiguous().view(like.dtype).view(len(views), *like.shape)
            for part, like in zip(parts, self._layout, strict=True)
        ]


class CachedFeed(Feed):
    """A feed that starts from the stored output of the backbone's frozen front. It takes no random crops.

    Models with the same front can share one `cache`.
    """

    def __init__(self, model: PooledNet, processes: Processes, precision: str, cut: Cut, cache: Cache) -> None:
        super().__init__(model, processes, precision)
        self._cut, self._cache = cut, cache
        self.batch_size *= 4 if cut.trained_stages == 0 else 1

    def prepare(self, views: Sequence[View]) -> None:
        missing = [view for view in dict.fromkeys(views) if view not in self._cache]
        batches, left = list(self.batches(missing)), len(missing)
        for batch, inputs in zip(progress(batches, "Caching"), super().inputs(batches), strict=True):
            inputs.require_read()
            with torch.no_grad(), self.autocast():
                # Stored with the channels last, as the backbone wants them back.
                front = [part.movedim(1, -1) for part in self._cut.front(inputs.tensors[0])]
            self._cache.put(batch, front, left := left - len(batch))

    def running(self) -> AbstractContextManager[object]:
        return self._cut.skipping_front()

    def inputs(self, batches: Iterable[Sequence[View]]) -> Iterator[Inputs]:
        for views in batches:
            share = [part[self.processes.share(len(views))].movedim(-1, 1) for part in self._cache.get(views)]
            yield Inputs(share, [None] * len(share[0]))

    def maps(self, tensors: list[Tensor]) -> list[Tensor]:
        with self.autocast():
            return [m.float() for m in self._cut.rest(tensors)]


def cache_descriptors(feed: Feed, views: Sequence[View], cache: Cache) -> Cache:
    """Add the whole descriptor of each view, for a stage in which the backbone and the pools are frozen."""
    views = [view for view in views if view not in cache]
    batches, left = list(feed.batches(views)), len(views)
    feed.prepare(views)
    for batch, inputs in zip(progress(batches, "Describing"), feed.inputs(batches), strict=True):
        inputs.require_read()
        with torch.no_grad(), feed.running():
            cache.put(batch, [feed.model.describe(feed.maps(inputs.tensors))], left := left - len(batch))
    return cache
