"""Loads views of images as batches of tensors."""

import multiprocessing
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._console import say
from .._distributed import Processes, local_processes
from .._errors import KSPDError
from .augmentation import Augmentation
from .images import ImageSource, Photographs
from .preprocessing import Preprocessing
from .sample import Sample
from .synthetic import Synthetic, ViewCount, views_to_fit
from .threads import in_background, worker_count
from .workers import RESULTS_AHEAD, Workers, reruns_a_script

# Worker processes take seconds to start, and need cores of their own.
_MIN_VIEWS_FOR_WORKERS = 4096
_MIN_CORES_FOR_WORKERS = 4
_SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True, slots=True)
class View:
    """An image, together with the crop and the flip in which the model sees it.

    Attributes:
        flip: Whether it is mirrored left to right.
        seed: The seed of a random crop and its augmentation. With None, it is what the model usually sees.
    """

    source: ImageSource | Synthetic
    flip: bool = False
    seed: int | None = None


def views_of(samples: Sequence[Sample], flips: Sequence[bool], synthetic: ViewCount) -> tuple[list[View], np.ndarray]:
    """Return the views that a head is fitted to, and the position of the sample that each shows.

    The images come first, once for each of `flips`, and the synthetic views last.
    """
    views = [(i, View(sample.path, flip)) for flip in flips for i, sample in enumerate(samples)]
    views += [(i, View(source)) for i, source in views_to_fit(samples, synthetic)]
    return [view for _, view in views], np.array([i for i, _ in views], int)


def announce_views(views: Sequence[View]) -> None:
    if labels := [view.source.label for view in views if isinstance(view.source, Synthetic)]:
        say(f"Drawing {len(labels):,} synthetic views of {len(set(labels)):,} classes that have few images.")


class Batch(NamedTuple):
    """The tensors of several views.

    Attributes:
        tensors: Named tensors, each with one row for each view.
        problems: For each view, None or the reason why it could not be read. The row of a view
            that could not be read must be ignored.
    """

    tensors: dict[Any, Tensor]
    problems: list[str | None]


class BatchSource(Protocol):
    """A batch source turns views into tensors, by decoding files or by reading a cache.

    In a distributed job, every process must call these methods with the same views.
    """

    def prepare(self, views: Sequence[View]) -> None:
        """Do the work for these views that is needed only once, such as filling a cache."""

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        """Yield this process's share of each batch of prepared views, on its device."""


@dataclass(frozen=True)
class Decoder:
    """Decodes views to "pixels", uint8 of shape (B, H, W, 3). It can be sent to a worker."""

    preprocessing: Preprocessing
    pin_memory: bool = False
    augmentation: Augmentation | None = None

    def __call__(self, views: Sequence[View]) -> Batch:
        shape = len(views), self.preprocessing.height, self.preprocessing.width, 3
        pixels = torch.empty(shape, dtype=torch.uint8, pin_memory=self.pin_memory)
        problems: list[str | None] = [None] * len(views)
        rows = pixels.numpy()
        for row, view in enumerate(views):
            try:
                rows[row] = self._decode(view)
            except KSPDError as error:
                rows[row] = 0
                problems[row] = str(error)
        return Batch({"pixels": pixels}, problems)

    @cached_property
    def _photographs(self) -> Photographs:
        return Photographs(most=2)  # Made on first use, since its lock cannot be sent to a worker.

    def _decode(self, view: View) -> np.ndarray:
        if isinstance(view.source, Synthetic):
            source: ImageSource = view.source.draw(max(self.preprocessing.height, self.preprocessing.width))
        else:
            source = self._photographs.cut(view.source)
        if view.seed is None:
            return self.preprocessing.pixels(source, view.flip)
        pixels = self.preprocessing.random_pixels(source, view.flip, view.seed)
        return self.augmentation(pixels, view.seed) if self.augmentation else pixels


class PixelSource:
    """The batch source that decodes image files ahead of the model, in threads or in processes.

    Args:
        workers: The number of worker processes, or 0 to use threads. With None, processes are
            used only to feed many files to a GPU. On the CPU the model is the slow part, so they
            would gain nothing.
        augmentation: What is applied after each random crop.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        processes: Processes,
        workers: int | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._augmentation = augmentation
        self._preprocessing = preprocessing
        self._processes = processes
        self._requested_workers = workers
        self._pinned = processes.device.type == "cuda"
        self._workers: Workers[Sequence[View], Batch] | None = None
        self._workers_in_use = threading.Lock()

    def prepare(self, views: Sequence[View]) -> None:
        pass

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        shares = [self._processes.share_of(views) for views in batches]
        for batch in self._decoded(shares):
            yield Batch({"pixels": self._on_device(batch.tensors["pixels"])}, list(batch.problems))

    def _decoded(self, shares: Sequence[Sequence[View]]) -> Iterator[Batch]:
        count = self.workers_for(shares)
        # The workers serve one stream of batches at a time, so a second stream gets threads.
        if not count or not self._workers_in_use.acquire(blocking=False):
            yield from self._decoded_in_this_process(shares)
            return
        try:
            if self._workers is None:
                decoder = Decoder(self._preprocessing, augmentation=self._augmentation)
                self._workers = Workers(decoder, count, self._pinned)
            yield from self._workers.map(shares)
        except BaseException:  # The workers may have died, as they do on Ctrl-C.
            self._workers = None
            raise
        finally:
            self._workers_in_use.release()

    def _decoded_in_this_process(self, shares: Sequence[Sequence[View]]) -> Iterator[Batch]:
        decoder = Decoder(self._preprocessing, self._pinned, self._augmentation)
        views = chain.from_iterable(shares)
        if self._augmentation and any(view.seed is not None for view in views):
            # Threads would share the global generators that an augmentation draws from.
            return map(decoder, shares)
        return in_background(decoder, shares)

    def workers_for(self, shares: Sequence[Sequence[View]]) -> int:
        """Return how many worker processes should decode these batches, or 0 for threads."""
        sources = (view.source for view in chain.from_iterable(shares))
        files = (source.picture if isinstance(source, Synthetic) else source for source in sources)
        are_files = all(isinstance(file, Path) and file.is_absolute() for file in files)
        if not shares or not are_files:
            return 0
        if multiprocessing.current_process().daemon:  # A daemon may not start processes.
            return 0
        if self._augmentation and not self._augmentation.can_go_to_workers:
            return 0
        if self._requested_workers is not None:
            return self._requested_workers
        if self._processes.device.type == "cpu" or worker_count() < _MIN_CORES_FOR_WORKERS:
            return 0
        if sum(map(len, shares)) < _MIN_VIEWS_FOR_WORKERS or reruns_a_script():
            return 0
        count = worker_count() - 1
        # Batches come back through shared memory, of which a container often has only 64 MB.
        batch_bytes = len(shares[0]) * self._preprocessing.height * self._preprocessing.width * 3
        needed = batch_bytes * (RESULTS_AHEAD + 1) * count * local_processes()
        if _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free < needed:
            return 0
        return count

    def _on_device(self, pixels: Tensor) -> Tensor:
        device = self._processes.device
        if device.type != "cuda":
            return pixels.to(device)
        # On a stream of its own, the copy runs beside the previous batch's kernels.
        copy_stream = torch.cuda.Stream(device)
        with torch.cuda.stream(copy_stream):
            pixels = pixels.to(device, non_blocking=True)
        torch.cuda.current_stream(device).wait_stream(copy_stream)
        pixels.record_stream(torch.cuda.current_stream(device))
        return pixels
