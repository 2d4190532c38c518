"""Defines the runner, which computes a model's outputs for many images, without gradients."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from timm.data import resolve_model_data_config

from .._console import progress, say, warn_once
from .._data import Augmentation, Batch, BatchSource, PixelSource, Preprocessing, View
from .._distributed import Arriving, Processes
from .._errors import KSPDError, is_out_of_memory
from .._models import Encoder, Name, PooledNet, Tensors
from .half import HalfPrecision

T = TypeVar("T")

# The number of pixels in a batch. On the CPU, a small batch keeps its activations in the
# processor's cache. A GPU needs a large batch to be busy.
_PIXELS_ON_CPU = 8 * 224**2
_PIXELS_ON_GPU = 256 * 224**2
_LARGEST_BATCH = 1024
# `run_checked` tolerates this many unreadable views, or this fraction of them if that is more.
_TOLERATED_COUNT = 8
_TOLERATED_FRACTION = 0.02


@dataclass(frozen=True)
class Outputs:
    """A runner's results for a batch of views.

    Attributes:
        positions: The index of each readable view, in the list that the runner was given.
        tensors: The outputs by name, with one row for each of `positions`.
        problems: An error message for each view that could not be read.
    """

    positions: list[int]
    tensors: Tensors
    problems: list[str]

    @classmethod
    def joined(cls, batches: Iterable[Self]) -> Self:
        """Join many batches into one, on the CPU."""
        positions, problems, parts = [], [], []
        for batch in batches:
            positions += batch.positions
            problems += batch.problems
            parts.append({name: tensor.cpu() for name, tensor in batch.tensors.items()})
        return cls(positions, join_rows(parts), problems)


@dataclass
class Runner:
    """Feeds the batches of a batch source to an encoder, and gathers the results of all processes.

    Fitting, evaluation, indexing and queries all go through a runner. `Runner.of` creates one that
    reads images. With several processes, each must call the same methods with the same views.

    Attributes:
        batch_size: How many views one process encodes at once. It is halved whenever the device
            runs out of memory.
        half: On a GPU, this is called in place of an fp32 encoder, and uses fp16 if that is safe.
    """

    encoder: Encoder
    source: BatchSource
    preprocessing: Preprocessing
    processes: Processes
    batch_size: int
    half: HalfPrecision | None = None

    @classmethod
    def of(
        cls,
        model: PooledNet,
        processes: Processes,
        precision: str = "fp32",
        workers: int | None = None,
        augmentation: Augmentation | None = None,
    ) -> Self:
        """Create a runner that decodes images. This moves `model` to the device, in its memory format.

        Args:
            precision: The backbone's precision; see `Encoder`.
            workers, augmentation: See `PixelSource`.
        """
        if model.in_chans != 3:
            raise KSPDError(
                f"Images are read in colour, but this model takes {model.in_chans} channels. "
                "Create the model with in_chans=3."
            )
        device = processes.device
        model.to(device, torch.float32, memory_format=model.memory_format)  # type: ignore[call-overload]
        preprocessing = Preprocessing.from_config(resolve_model_data_config(model))
        batch_pixels = _PIXELS_ON_CPU if device.type == "cpu" else _PIXELS_ON_GPU
        image_pixels = preprocessing.height * preprocessing.width
        batch_size = min(_LARGEST_BATCH, max(2, batch_pixels // image_pixels))
        source = PixelSource(preprocessing, processes, workers, augmentation)
        encoder = Encoder(model, precision)
        half = None
        if precision == "fp32" and device.type == "cuda":
            half = HalfPrecision(encoder)
        return cls(encoder, source, preprocessing, processes, batch_size, half)

    @property
    def model(self) -> PooledNet:
        return self.encoder.model

    def reading(self, source: BatchSource, batch_size: int) -> Self:
        """Return a runner with the same encoder, which reads from another source."""
        return replace(self, source=source, batch_size=batch_size)

    def blank(self, count: int) -> Tensors:
        """Return a batch of grey images, for trying the encoder or measuring its outputs."""
        shape = count, self.preprocessing.height, self.preprocessing.width, 3
        return {"pixels": torch.full(shape, 128, dtype=torch.uint8, device=self.processes.device)}

    def run(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Iterator[Outputs]:
        """Yield the outputs for the views, in order, one batch at a time.

        Every process gets the whole of each batch, on its own device.

        Args:
            outputs: The names of the tensors to compute.
            description: The label of the progress bar.
        """
        start = 0
        for batch, share in self.shares(views, outputs, description):
            # The gathered batch may end in rows of padding, which are dropped.
            problems = self.processes.gather_lists(share.problems)[: len(batch)]
            readable = [row for row, problem in enumerate(problems) if problem is None]
            # A slice needs no copy.
            rows = slice(len(batch)) if len(readable) == len(batch) else readable
            tensors = {name: self.processes.gather(x)[rows] for name, x in share.tensors.items()}
            positions = [start + row for row in readable]
            yield Outputs(positions, tensors, [problem for problem in problems if problem])
            start += len(batch)

    def run_checked(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Iterator[Outputs]:
        """Like `run`, for images that were all readable earlier. It never yields an empty batch.

        If a few have become unreadable, they are named in warnings and left out. If many have, a
        disk has probably gone and the result would be worthless, so this raises a KSPDError.
        """
        tolerated = max(_TOLERATED_COUNT, _TOLERATED_FRACTION * len(views))
        tolerated = min(tolerated, len(views) - 1)
        lost = 0
        for batch in self.run(views, outputs, description):
            lost += len(batch.problems)
            if lost > tolerated:
                raise KSPDError(
                    f"Too many images have become unreadable. {batch.problems[0]} "
                    "Once they can be read again, continue with --resume."
                )
            for problem in batch.problems:
                warn_once(f"Left out an image. {problem}")
            if batch.positions:
                yield batch

    def run_to_cpu(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Iterator[Outputs]:
        """Like `run`, but the outputs are on the CPU.

        To keep a GPU busy, it starts each batch before it waits for the previous one's outputs.
        """
        on_device = self.run(views, outputs, description)
        transfers = ((batch, Arriving(batch.tensors)) for batch in on_device)
        for batch, arriving in _one_behind(transfers):
            tensors = arriving.wait()
            if self.gives_up_half(tensors):
                batch_views = [views[i] for i in batch.positions]
                again = Outputs.joined(self.run(batch_views, outputs, description))
                positions = [batch.positions[i] for i in again.positions]
                yield Outputs(positions, again.tensors, batch.problems + again.problems)
            else:
                yield replace(batch, tensors=tensors)

    def gives_up_half(self, tensors: Tensors) -> bool:
        """Turn fp16 off for good if these outputs are not finite, since it may have overflowed.

        Returns:
            Whether that happened. The caller must then compute the outputs again.
        """
        if self.half is None or all(tensor.isfinite().all() for tensor in tensors.values()):
            return False
        self.half.is_used = False
        return True

    def collect(self, views: Sequence[View], outputs: Sequence[Name], description: str) -> Outputs:
        """Return everything that `run` yields, as one batch on the CPU."""
        return Outputs.joined(self.run_to_cpu(views, outputs, description))

    def shares(
        self, views: Sequence[View], outputs: Sequence[Name], description: str
    ) -> Iterator[tuple[Sequence[View], Batch]]:
        """Yield each batch of the views, with the outputs for only this process's share of it."""
        self.source.prepare(views)
        # The processes must agree on a size, and one of them may have had to halve its own.
        size = min(self.processes.gather_lists([self.batch_size])) * self.processes.count
        batches = [views[start : start + size] for start in range(0, len(views), size)]
        for batch, share in zip(progress(batches, description), self.source.load(batches), strict=True):
            yield batch, Batch(self.encode(share.tensors, outputs), share.problems)

    @torch.no_grad()
    def encode(self, inputs: Tensors, outputs: Sequence[Name]) -> Tensors:
        """Run the encoder on `inputs`, in parts that are small enough for the device's memory."""
        count = len(next(iter(inputs.values())))
        encoder = self.encoder if self.half is None else self.half
        while True:
            size = min(count, self.batch_size)
            try:
                return join_rows(encoder(part, outputs) for part in split_rows(inputs, size))
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size = size // 2
            say(f"Memory ran out for {size} images at once. Continuing with {self.batch_size}.")


def _one_behind(items: Iterable[T]) -> Iterator[T]:
    """Yield each item only after the next one has been produced."""
    waiting: list[T] = []
    for item in items:
        yield from waiting
        waiting = [item]
    yield from waiting


def split_rows(tensors: Tensors, size: int) -> list[Tensors]:
    """Split a batch into smaller ones of up to `size` rows."""
    parts = zip(*(tensor.split(size) for tensor in tensors.values()), strict=True)
    return [dict(zip(tensors, part, strict=True)) for part in parts]


def join_rows(batches: Iterable[Tensors]) -> Tensors:
    """Concatenate batches into one. A single batch is returned without a copy."""
    parts = list(batches)
    if not parts:
        return {}
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
