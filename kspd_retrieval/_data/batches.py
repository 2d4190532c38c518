"""Batch sources: from views of images to this process's tensors. A source knows no model."""

import multiprocessing
import shutil
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._distributed import Processes, local_processes
from .._errors import KSPDError
from .augmentation import Augmentation
from .images import ImageSource
from .preprocessing import Preprocessing
from .threads import in_background, worker_count
from .workers import RESULTS_AHEAD, Workers

# Workers take seconds to start, and need cores of their own.
_VIEWS_FOR_WORKERS, _CORES_FOR_WORKERS = 4096, 4
_SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True, slots=True)
class View:
    """One look at an image: its centre, or with a `seed` a random crop."""

    source: ImageSource
    flip: bool = False
    seed: int | None = None


class Batch(NamedTuple):
    """Tensors by name, with a row for each view. A view that could not be read has a problem, and a row to ignore."""

    tensors: dict[Any, Tensor]
    problems: list[str | None]


class BatchSource(Protocol):
    """Every process must call these methods with the same views."""

    def prepare(self, views: Sequence[View]) -> None:
        """Do once whatever `load` need not repeat for these views."""

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        """This process's share of each batch of prepared views, on its device."""


@dataclass(frozen=True)
class Decoder:
    """Views to "pixels", (B, H, W, 3) bytes. It can be pickled into a worker."""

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
                rows[row], problems[row] = 0, str(error)
        return Batch({"pixels": pixels}, problems)

    def _decode(self, view: View) -> np.ndarray:
        if view.seed is None:
            return self.preprocessing.pixels(view.source, view.flip)
        pixels = self.preprocessing.random_pixels(view.source, view.flip, view.seed)
        return self.augmentation(pixels, view.seed) if self.augmentation else pixels


class PixelSource:
    """Decodes images ahead of the model, in threads or in worker processes.

    Args:
        workers: How many processes; 0 for threads. With None, a long stream of files for a GPU gets processes.
            On the CPU the model is the slow part, and they would gain nothing.
        augmentation: Follows each random crop.
    """

    def __init__(
        self,
        preprocessing: Preprocessing,
        processes: Processes,
        workers: int | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._augmentation = augmentation
        self._preprocessing, self._processes, self._asked = preprocessing, processes, workers
        self._pinned = processes.device.type == "cuda"
        self._workers: Workers[Sequence[View], Batch] | None = None
        self._workers_in_use = threading.Lock()

    def prepare(self, views: Sequence[View]) -> None:
        pass

    def load(self, batches: Sequence[Sequence[View]]) -> Iterator[Batch]:
        for batch in self._decoded([self._processes.share_of(views) for views in batches]):
            yield Batch({"pixels": self._on_device(batch.tensors["pixels"])}, list(batch.problems))

    def _decoded(self, shares: Sequence[Sequence[View]]) -> Iterator[Batch]:
        count, augmentation = self.workers_for(shares), self._augmentation
        if not count or not self._workers_in_use.acquire(blocking=False):
            decoder = Decoder(self._preprocessing, self._pinned, augmentation)
            # Threads would share the generators that an augmentation draws from.
            draws = augmentation and any(view.seed is not None for views in shares for view in views)
            yield from map(decoder, shares) if draws else in_background(decoder, shares)
            return
        try:
            self._workers = self._workers or Workers(
                Decoder(self._preprocessing, False, augmentation), count, self._pinned
            )
            yield from self._workers.map(shares)
        except BaseException:  # After Ctrl-C, for one, they are gone.
            self._workers = None
            raise
        finally:
            self._workers_in_use.release()

    def workers_for(self, shares: Sequence[Sequence[View]]) -> int:
        """How many processes decode these batches. With 0, threads do."""
        sources = (view.source for views in shares for view in views)
        if not shares or not all(isinstance(source, Path) and source.is_absolute() for source in sources):
            return 0
        if multiprocessing.current_process().daemon:  # It may have no children.
            return 0
        if self._augmentation and not self._augmentation.can_go_to_workers:
            return 0
        if self._asked is not None:
            return self._asked
        if self._processes.device.type == "cpu" or worker_count() < _CORES_FOR_WORKERS:
            return 0
        if sum(map(len, shares)) < _VIEWS_FOR_WORKERS:
            return 0
        count = worker_count() - 1
        # Batches come back through shared memory, of which a container often has only 64 MB.
        batch_bytes = len(shares[0]) * self._preprocessing.height * self._preprocessing.width * 3
        needed = batch_bytes * (RESULTS_AHEAD + 1) * count * local_processes()
        return 0 if _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free < needed else count

    def _on_device(self, pixels: Tensor) -> Tensor:
        device = self._processes.device
        if device.type != "cuda":
            return pixels.to(device)
        # On a stream of its own, the copy runs beside the previous batch's kernels.
        with torch.cuda.stream(copier := torch.cuda.Stream(device)):
            pixels = pixels.to(device, non_blocking=True)
        torch.cuda.current_stream(device).wait_stream(copier)
        pixels.record_stream(torch.cuda.current_stream(device))
        return pixels
