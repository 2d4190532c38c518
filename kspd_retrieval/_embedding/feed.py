"""The one way from images to a model's outputs, for training, evaluation, indexing and queries."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from timm.data import resolve_model_data_config
from torch import Tensor

from .._console import progress
from .._data import ImageSource, Preprocessing, in_background
from .._distributed import Processes
from .._errors import KSPDError
from .._models import PooledNet

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, slots=True)
class View:
    """One look at an image: its centre, or with a `seed` a random crop."""

    source: ImageSource
    flip: bool = False
    seed: int | None = None


@dataclass(frozen=True)
class Inputs:
    """One process's share of a batch. An image that could not be read is black, and has a problem."""

    tensors: list[Tensor]
    problems: list[str | None]

    def require_read(self) -> None:
        for problem in filter(None, self.problems):
            raise KSPDError(problem)


@dataclass(frozen=True)
class Outputs:
    """A batch's results for the views that could be read, whose places among all views are `positions`."""

    positions: list[int]
    tensors: list[Tensor]
    problems: list[str]


class Feed:
    """Decodes images beside the model's work. It moves `model` to the device, and makes it channels-last.

    Args:
        precision: Of the backbone: "fp32", "bf16" or "fp16". Everything after it is in fp32.
    """

    def __init__(self, model: PooledNet, processes: Processes, precision: str = "fp32") -> None:
        if model.in_chans != 3:
            raise KSPDError(f"Images are read in colour, but this model takes {model.in_chans} channels. Use 3.")
        self.model, self.processes, self.precision = model, processes, precision
        model.to(processes.device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.preprocessing = Preprocessing.from_config(resolve_model_data_config(model))
        # On the CPU a small batch keeps its activations in the cache; a GPU needs a large one to be busy.
        images_of_224 = 8 if processes.device.type == "cpu" else 256
        self.batch_size = max(2, images_of_224 * 224**2 // (self.preprocessing.height * self.preprocessing.width))

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.processes.device.type, _DTYPES.get(self.precision), self.precision in _DTYPES)

    def prepare(self, views: Sequence[View]) -> None:
        """Do once whatever `inputs` need not repeat for these views."""

    def running(self) -> AbstractContextManager[object]:
        """The block within which `maps` and its backward pass must run."""
        return nullcontext()

    def _decode(self, views: Sequence[View]) -> tuple[Tensor, list[str | None]]:
        settings = self.preprocessing
        pixels, problems = [], list[str | None]()
        for view in views[self.processes.share(len(views))]:
            try:
                if view.seed is None:
                    pixels.append(settings.pixels(view.source, view.flip))
                else:
                    pixels.append(settings.random_pixels(view.source, view.flip, view.seed))
                problems.append(None)
            except KSPDError as error:
                pixels.append(np.zeros((settings.height, settings.width, 3), np.uint8))
                problems.append(str(error))
        return settings.stack(pixels, self.processes.device), problems

    def inputs(self, batches: Iterable[Sequence[View]]) -> Iterator[Inputs]:
        """This process's share of each batch, whose size must be a multiple of the number of processes."""
        for pixels, problems in in_background(self._decode, batches):
            yield Inputs([self.preprocessing.to_input(pixels, self.processes.device)], problems)

    def maps(self, tensors: list[Tensor]) -> list[Tensor]:
        with self.autocast():
            return [m.float() for m in self.model.backbone(tensors[0])]

    def batches(self, views: Sequence[View]) -> Iterator[list[View]]:
        """The last batch is padded with repeats, so that every process gets as many views."""
        size = self.batch_size * self.processes.count
        for start in range(0, len(views), size):
            batch = list(views[start : start + size])
            yield batch + batch[-1:] * (-len(batch) % self.processes.count)

    def apply(
        self, function: Callable[[list[Tensor]], Sequence[Tensor]], views: Sequence[View], description: str
    ) -> Iterator[Outputs]:
        """`function` of the views' maps, in order and each once, on every process. Results stay on the device."""
        self.prepare(views)
        size = self.batch_size * self.processes.count
        starts = range(0, len(views), size)
        for start, inputs in zip(progress(starts, description), self.inputs(self.batches(views)), strict=True):
            with torch.no_grad(), self.running():
                results = [self.processes.gather(result) for result in function(self.maps(inputs.tensors))]
            problems = self.processes.gather_lists(inputs.problems)[: len(views) - start]
            kept = [i for i, problem in enumerate(problems) if problem is None]
            rows = slice(len(kept)) if len(kept) == len(problems) else kept
            yield Outputs([start + i for i in kept], [result[rows] for result in results], list(filter(None, problems)))

    def embed(self, views: Sequence[View]) -> Iterator[Outputs]:
        return self.apply(lambda maps: self.model.from_maps(maps)[1:], views, "Embedding")

    def describe(self, views: Sequence[View]) -> Iterator[Outputs]:
        return self.apply(lambda maps: [self.model.describe(maps)], views, "Describing")


def collect(batches: Iterable[Outputs]) -> Outputs:
    """Many batches as one, on the CPU."""
    positions, problems, tensors = [], [], []
    for batch in batches:
        positions += batch.positions
        problems += batch.problems
        tensors.append([tensor.cpu() for tensor in batch.tensors])
    return Outputs(positions, [torch.cat(parts) for parts in zip(*tensors, strict=True)], problems)
