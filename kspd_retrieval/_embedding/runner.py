"""Running an encoder over a batch source, with no gradient: for fitting, evaluation, indexing and queries."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from timm.data import resolve_model_data_config

from .._console import progress, say, warn_once
from .._data import Batch, BatchSource, PixelSource, Preprocessing, View
from .._distributed import Arriving, Processes
from .._errors import KSPDError, is_out_of_memory
from .._models import Encoder, Name, PooledNet, Tensors
from .half import HalfPrecision

T = TypeVar("T")

# On the CPU a small batch keeps its activations in the cache; a GPU needs a large one to be busy.
_PIXELS_ON_CPU, _PIXELS_ON_GPU = 8 * 224**2, 256 * 224**2
_LARGEST_BATCH = 1024
_FEW_LOST, _SHARE_LOST = 8, 0.02


@dataclass(frozen=True)
class Outputs:
    """The results for the views that could be read, whose places among all views are `positions`."""

    positions: list[int]
    tensors: Tensors
    problems: list[str]

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        """Many batches as one, on the CPU."""
        positions, problems, parts = [], [], []
        for batch in batches:
            positions += batch.positions
            problems += batch.problems
            parts.append({name: tensor.cpu() for name, tensor in batch.tensors.items()})
        return cls(positions, join_rows(parts), problems)


@dataclass
class Runner:
    """Joins an encoder to a source. `Runner.of(model, processes)` makes one that reads images.

    Attributes:
        batch_size: How many views one process encodes at once. It halves whenever the device runs out of memory.
        half: Stands in for an fp32 encoder on a GPU.
    """

    encoder: Encoder
    source: BatchSource
    preprocessing: Preprocessing
    processes: Processes
    batch_size: int
    half: HalfPrecision | None = None

    @classmethod
    def of(cls, model: PooledNet, processes: Processes, precision: str = "fp32", workers: int | None = None) -> Self:
        """It moves `model` to the device, and makes it channels-last. See `Encoder` and `PixelSource`."""
        if model.in_chans != 3:
            raise KSPDError(f"Images are read in colour, but this model takes {model.in_chans} channels. Use 3.")
        model.to(processes.device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
        preprocessing = Preprocessing.from_config(resolve_model_data_config(model))
        pixels = _PIXELS_ON_CPU if processes.device.type == "cpu" else _PIXELS_ON_GPU
        batch_size = min(_LARGEST_BATCH, max(2, pixels // (preprocessing.height * preprocessing.width)))
        source = PixelSource(preprocessing, processes, workers)
        encoder = Encoder(model, precision)
        half = HalfPrecision(encoder) if precision == "fp32" and processes.device.type == "cuda" else None
        return cls(encoder, source, preprocessing, processes, batch_size, half)

    @property
    def model(self) -> PooledNet:
        return self.encoder.model

    def reading(self, source: BatchSource, batch_size: int) -> Self:
        """The same encoder over another source."""
        return replace(self, source=source, batch_size=batch_size)

    def blank(self, count: int) -> Tensors:
        """Grey images, with which to measure the encoder."""
        shape = count, self.preprocessing.height, self.preprocessing.width, 3
        return {"pixels": torch.full(shape, 128, dtype=torch.uint8, device=self.processes.device)}

    def run(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Iterator[Outputs]:
        """The outputs for each view, in order and on every process. They stay on the device."""
        start = 0
        for batch, share in self.shares(views, outputs, description):
            problems = self.processes.gather_lists(share.problems)[: len(batch)]
            read = [row for row, problem in enumerate(problems) if problem is None]
            rows = slice(len(batch)) if len(read) == len(batch) else read
            tensors = {name: self.processes.gather(tensor)[rows] for name, tensor in share.tensors.items()}
            yield Outputs([start + row for row in read], tensors, list(filter(None, problems)))
            start += len(batch)

    def run_checked(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Iterator[Outputs]:
        """`run`, for images that were all readable a while ago. It yields no empty batch.

        A few that have gone bad are named and left out. Many mean that a disk has gone, and the result is worthless.
        """
        lost, tolerated = 0, min(len(views) - 1, max(_FEW_LOST, _SHARE_LOST * len(views)))
        for batch in self.run(views, outputs, description):
            if (lost := lost + len(batch.problems)) > tolerated:
                raise KSPDError(
                    f"Too many images have become unreadable. {batch.problems[0]} Then go on with --resume."
                )
            for problem in batch.problems:
                warn_once(f"Left out an image. {problem}")
            if batch.positions:
                yield batch

    def run_to_cpu(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Iterator[Outputs]:
        """`run`, with the outputs on the CPU. A GPU is given each batch before the one before is waited for."""
        batches = ((batch, Arriving(batch.tensors)) for batch in self.run(views, outputs, description))
        for batch, arriving in _one_behind(batches):
            tensors = arriving.wait()
            if self.gives_up_half(tensors):
                again = Outputs.joined(self.run([views[i] for i in batch.positions], outputs, description))
                positions = [batch.positions[i] for i in again.positions]
                yield Outputs(positions, again.tensors, batch.problems + again.problems)
            else:
                yield replace(batch, tensors=tensors)

    def gives_up_half(self, tensors: Tensors) -> bool:
        """If fp16 may have overflowed in these outputs, it goes over to fp32, and they must be made again."""
        if self.half is None or all(tensor.isfinite().all() for tensor in tensors.values()):
            return False
        self.half.is_used = False
        return True

    def collect(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Outputs:
        """What `run` gives, as one batch on the CPU."""
        return Outputs.joined(self.run_to_cpu(views, outputs, description))

    def shares(
        self, views: Sequence[View], outputs: Sequence[Name], description: str
    ) -> Iterator[tuple[Sequence[View], Batch]]:
        """Each batch of the views, with the outputs for this process's share of it."""
        self.source.prepare(views)
        # Agreed on, since one device may have run out of memory and another not.
        size = min(self.processes.gather_lists([self.batch_size])) * self.processes.count
        batches = [views[start : start + size] for start in range(0, len(views), size)]
        for batch, share in zip(progress(batches, description), self.source.load(batches), strict=True):
            yield batch, Batch(self.encode(share.tensors, outputs), share.problems)

    @torch.no_grad()
    def encode(self, inputs: Tensors, outputs: Sequence[Name]) -> Tensors:
        """The encoder's outputs, in parts as large as the device can take."""
        count, encoder = len(next(iter(inputs.values()))), self.half or self.encoder
        while True:
            size = min(count, self.batch_size)
            try:
                return join_rows(encoder(part, outputs) for part in split_rows(inputs, size))
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = size // 2
            say(f"Memory ran out for {size} images at once. Going on with {self.batch_size}.")


def _one_behind(items: Iterable[T]) -> Iterator[T]:
    """The items, each given only once the next has been made."""
    waiting: list[T] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


def split_rows(tensors: Tensors, size: int) -> list[Tensors]:
    """A batch as smaller ones of up to `size` rows."""
    parts = zip(*(tensor.split(size) for tensor in tensors.values()), strict=True)
    return [dict(zip(tensors, part, strict=True)) for part in parts]


def join_rows(batches: Iterable[Tensors]) -> Tensors:
    """Batches as one."""
    first, *others = list(batches) or [{}]
    if not others:
        return first
    return {name: torch.cat([first[name], *(batch[name] for batch in others)]) for name in first}
