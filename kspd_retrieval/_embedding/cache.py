"""Caches the output of a model's frozen part, so that it is computed only once for each view."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._console import warn
from .._data import Batch, View
from .._distributed import Processes, local_processes, to_device
from .._models import Backbone, Name, Origin, Tensors
from .runner import Runner

_BYTES_IN_MEMORY = 2**27
_SHARE_OF_DISK = 0.8
# Without the backbone, a batch can be this large even on the CPU.
_BATCH_SIZE_WITHOUT_BACKBONE = 64


def _channels_last(tensor: Tensor) -> Tensor:
    """Move the channels to the last axis. That is the memory layout in which the model runs."""
    return tensor.movedim(1, -1)


class Cache:
    """Stores named tensors for each view, as one row of bytes.

    A small cache stays in memory. A larger one moves to an unnamed temporary file, which disappears
    even if the process is killed. With several processes, each stores only the views that it
    computed, and `get` exchanges them.
    """

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # Where each view's row starts in the file. None means that another process stores it.
        self._offsets: dict[View, int | None] = {}
        # Why a view could not be read.
        self._problems: dict[View, str] = {}
        # Tensors without data, which record the shape and dtype of each tensor in a row.
        self._layout: Tensors = {}

    def __contains__(self, view: View) -> bool:
        return view in self._offsets

    def __iter__(self) -> Iterator[View]:
        return iter(self._offsets)

    def __len__(self) -> int:
        return len(self._offsets)

    def put(self, views: Sequence[View], share: Batch) -> None:
        """Store a batch of new views. `share` contains the rows that this process computed."""
        as_bytes = []
        self._layout = {}
        for name, tensor in share.tensors.items():
            stored = _channels_last(tensor).contiguous()
            self._layout[name] = torch.empty_like(stored[0], device="meta")
            as_bytes.append(stored.flatten(1).view(torch.uint8))
        rows = torch.cat(as_bytes, 1).cpu().numpy()

        # The share may end in rows of padding, which both loops leave out.
        self._offsets |= dict.fromkeys(views)
        own_views = views[self._processes.share(len(views))]
        for view, row in zip(own_views, rows, strict=False):
            self._offsets[view] = self._file.seek(0, os.SEEK_END)
            self._file.write(row.data)
        for view, problem in zip(views, self._processes.gather_lists(share.problems), strict=False):
            if problem:
                self._problems[view] = problem

    def get(self, views: Sequence[View]) -> Batch:
        """Return this process's share of a batch of stored views, on its device."""
        sizes = [like.nbytes for like in self._layout.values()]
        padded = self._processes.padded(views)
        rows = torch.zeros(len(padded), sum(sizes), dtype=torch.uint8)
        for row, view in zip(rows.numpy(), padded, strict=True):
            offset = self._offsets[view]
            if offset is not None:
                self._file.seek(offset)
                self._file.readinto(row)

        # Each row is zero in every process but one, so summing over the processes exchanges them.
        rows = self._processes.total(to_device(rows, self._processes.device))
        own = self._processes.share(len(views))
        tensors = {}
        for (name, like), part in zip(self._layout.items(), rows[own].split(sizes, 1), strict=True):
            stored = part.contiguous().view(like.dtype).view(len(part), *like.shape)
            tensors[name] = stored.movedim(-1, 1)
        return Batch(tensors, [self._problems.get(view) for view in padded[own]])


class CachedSource:
    """A batch source that computes a runner's outputs `names` once, and then reads a cache.

    It is not meant for random crops, since those views never repeat.

    Attributes:
        cache: Where they are stored.
        planned_bytes: The space that this process will need, to fill the cache and any before it.
    """

    def __init__(self, runner: Runner, names: Sequence[Name], cache: Cache, planned_bytes: int) -> None:
        self._runner = runner
        self._names = names
        self.cache = cache
        self.planned_bytes = planned_bytes

    def prepare(self, views: Sequence[View]) -> None:
        missing = [view for view in dict.fromkeys(views) if view not in self.cache]
        if missing:
            for batch, share in self._runner.shares(missing, self._names, "Caching"):
                self.cache.put(batch, share)

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        return map(self.cache.get, batches)


def cached(runner: Runner, names: Sequence[Name], cache: Cache, views: int) -> Runner:
    """Return a runner that computes the tensors `names` once for each view, and starts from them.

    If the temporary folder lacks the space, this warns and returns `runner` itself.

    Args:
        cache: Where the tensors are stored. Models that compute the same ones can share a cache.
        views: How many views the cache will contain when it is full.
    """
    processes = runner.processes
    folder = tempfile.gettempdir()
    one_view = runner.encode(runner.blank(1), names)
    bytes_per_view = sum(tensor.nbytes for tensor in one_view.values())
    needed = (views - len(cache)) * bytes_per_view // processes.count
    if isinstance(runner.source, CachedSource):  # That earlier cache has yet to be filled too.
        needed += runner.source.planned_bytes

    needed_on_machine = needed * local_processes()
    fits = needed <= _BYTES_IN_MEMORY or needed_on_machine < _SHARE_OF_DISK * shutil.disk_usage(folder).free
    if not all(processes.gather_lists([fits])):
        warn(
            f"A cache would need {needed_on_machine / 1e9:,.1f} GB, more than {folder} can spare, "
            "so the frozen layers run in every epoch. "
            "To save that time, set TMPDIR to a larger disk."
        )
        return runner

    batch_size = runner.batch_size
    if "front" not in names:
        batch_size = max(batch_size, _BATCH_SIZE_WITHOUT_BACKBONE)
    return runner.reading(CachedSource(runner, names, cache, needed), batch_size)


class _Maps(NamedTuple):
    origins: Mapping[Name, Origin]
    source: CachedSource
    batch_size: int

    def take_from(self, other: "_Maps", backbone: Backbone, at_once: int) -> None:
        """Copy the views that only `other` has, as `backbone` would give them."""
        name_of = {origin: name for name, origin in other.origins.items()}
        missing = [view for view in other.source.cache if view not in self.source.cache]
        for start in range(0, len(missing), at_once):
            tensors, problems = other.source.cache.get(batch := missing[start : start + at_once])
            renamed = {name: tensors[name_of[origin]] for name, origin in self.origins.items()}
            self.source.cache.put(batch, Batch(backbone.aligned(renamed), problems))


class MapCaches:
    """The cached outputs of frozen backbones, which the models on one backbone share."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, list[_Maps]] = {}

    def reading(self, runner: Runner, views: int, weights: Hashable = None) -> Runner:
        """Return a runner that starts from the backbone's outputs, or from the front of the encoder's cut.

        Its cache gets whatever a survey has stored. `views` is as for `cached`. `weights` tells backbones apart.
        """
        backbone, cut = runner.model.backbone, runner.encoder.cut
        origins: Mapping[Name, Origin] = backbone.origins if cut is None else {"front": cut.stage}
        key = weights, runner.preprocessing, runner.encoder.precision, cut is None
        alike = self._sources.setdefault(key, [])
        known = next((each for each in alike if each.origins.items() >= origins.items()), None)
        if known is None:
            from_cache = cached(runner, list(origins), Cache(runner.processes), views)
            if not isinstance(from_cache.source, CachedSource):
                return runner
            alike.append(known := _Maps(origins, from_cache.source, from_cache.batch_size))
        for other in alike if known.origins == origins else ():
            # A model's own earlier map may have been trimmed to suit its last one.
            if "earlier_map" not in other.origins and set(other.origins.values()) >= set(origins.values()):
                known.take_from(other, backbone, runner.batch_size)
        return runner.reading(known.source, known.batch_size)

    @staticmethod
    def views_in(runner: Runner) -> list[View]:
        return list(runner.source.cache) if isinstance(runner.source, CachedSource) else []
