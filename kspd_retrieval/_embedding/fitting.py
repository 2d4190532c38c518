"""Fits a model's pools and neck to images, in the steps that need no labels.

A sketch is a descriptor after the neck has normalised and folded it; see `Neck.sketch`.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._data import Sample, View
from .._models import PooledNet, Tensors
from .._pooling import unit
from .compression import by_neighbours
from .runner import Outputs, Runner

T = TypeVar("T")
MAX_SAMPLE = 4096  # The most views whose sketches are in memory at once.
UNFITTED = (
    "This model's head was never fitted to images, so even unrelated ones get nearly the same embedding. "
    "Fit it with `kspd train` or `kr.fit_head`, or give an index as MODEL."
)
_LOCAL_DESCRIPTORS_FOR_POOLS = 25_088
_FEWEST_IMAGES_FOR_POOLS = 32
_MOST_IMAGES_FOR_POOLS = 2048
_VALUES_FOR_POOLS = 2**28
_VALUES_FOR_STATISTICS = 2**26
_IMAGES_FOR_WINDOWS = 512
# A window is a part of a feature map. These spans, as fractions of each side, make four overlapping
# windows. They avoid the map's rim, which is mostly background.
_WINDOW_SPANS = ((1 / 7, 4 / 7), (3 / 7, 6 / 7))
# The embedding has unit length, so the weights' scale only sets how fast an optimizer changes them.
_WEIGHT_SCALE = 0.05


def some_of(items: Sequence[T], most: int) -> list[T]:
    """Return a seeded, shuffled sample of up to `most` items. Any prefix is a fair sample too."""
    return [items[i] for i in np.random.default_rng(0).permutation(len(items))[:most]]


def fitting_device(model: PooledNet) -> torch.device:
    """Return the model's device, or the CPU in place of MPS, which has no fp64."""
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "mps" else device


def sample_for_pools(runner: Runner, views: Sequence[View]) -> list[View]:
    """Return the views whose maps `initialize_pools` holds in memory."""
    # This assumes the usual last feature map, with one position for each 32 x 32 pixels.
    pixels = runner.preprocessing.height * runner.preprocessing.width
    positions, values = pixels // 32**2, round(pixels * runner.model.backbone.values_per_pixel)
    count = min(_LOCAL_DESCRIPTORS_FOR_POOLS // positions, _VALUES_FOR_POOLS // values, _MOST_IMAGES_FOR_POOLS)
    return some_of(views, max(count, _FEWEST_IMAGES_FOR_POOLS))


def initialize_pools(runner: Runner, views: Sequence[View]) -> None:
    """Fit the pools' channel reductions, codebooks and mixtures, identically in every process."""
    model = runner.model
    pools = list(enumerate(model.pools))  # Each pool, with the index of the map that it takes.
    if model.horde is not None:
        pools.append((-1, model.horde.pool))
    pools = [(stage, pool) for stage, pool in pools if pool.needs_data]
    if not pools:
        return

    found = runner.collect(sample_for_pools(runner, views), runner.encoder.maps, "Sampling")

    def fit() -> None:
        maps = model.focused({name: tensor.float() for name, tensor in found.tensors.items()})
        for stage, pool in pools:
            pool.initialize(maps[stage].to(runner.processes.device))

    if found.positions:
        runner.processes.from_main(fit)
        runner.processes.copy_from_main(model)


def _span_of(side: int, span: tuple[float, float]) -> slice:
    """Convert a span in fractions of a side to a slice, which covers at least one position."""
    start = round(side * span[0])
    stop = round(side * span[1])
    return slice(start, max(start + 1, stop))


def _window_of(found: Tensors, down: tuple[float, float], across: tuple[float, float]) -> Tensors:
    """Crop the backbone's outputs to one window. The token has no grid, so it stays whole."""
    window = dict(found)
    for name, tensor in found.items():
        if name != "token":
            height, width = tensor.shape[2:]
            window[name] = tensor[:, :, _span_of(height, down), _span_of(width, across)]
    return window


def describe_windows(runner: Runner, views: Sequence[View]) -> Iterator[Tensor]:
    """Yield batches of descriptors, for four windows in the maps of a sample of the views."""
    for batch in runner.run(some_of(views, _IMAGES_FOR_WINDOWS), runner.encoder.maps, "Sampling"):
        if not batch.positions:
            continue
        for down, across in itertools.product(_WINDOW_SPANS, repeat=2):
            window = _window_of(batch.tensors, down, across)
            yield runner.encode(window, ["descriptor"])["descriptor"]


@torch.no_grad()
def fit_statistics(model: PooledNet, batches: Iterable[Outputs]) -> Iterator[Outputs]:
    """Fit the neck's means and variances to the descriptors of the first batches.

    Returns:
        All the batches, including the first ones, so that a stream needs to be computed only once.
    """
    remaining = iter(batches)
    first_batches = []
    value_count = 0
    for batch in remaining:
        first_batches.append(batch)
        value_count += batch.tensors["descriptor"].numel()
        if value_count >= _VALUES_FOR_STATISTICS:
            break
    if value_count:
        descriptors = torch.cat([batch.tensors["descriptor"] for batch in first_batches])
        model.neck.fit_statistics(descriptors)
    return itertools.chain(first_batches, remaining)


@torch.no_grad()
def sketch(model: PooledNet, descriptors: Tensor) -> Tensor:
    """Return the input of the first linear layer: the neck's, or if it has none, the classifier."""
    if model.neck.projection is None:
        return model.neck(descriptors)
    return model.neck.sketch(descriptors)


def sketch_all(model: PooledNet, batches: Iterable[Outputs], device: torch.device) -> tuple[Tensor, list[int]]:
    """Return the sketches, (n, sketch_size) on `device`, and the positions of their views."""
    sketches = [torch.empty(0, model.neck.sketch_size, device=device)]
    positions = []
    for batch in batches:
        if batch.positions:
            sketches.append(sketch(model, batch.tensors["descriptor"]).to(device))
            positions += batch.positions
    return torch.cat(sketches), positions


@torch.no_grad()
def set_projection(model: PooledNet, rows: Tensor) -> Tensor:
    """Rescale `rows`, make them the weights of the neck's linear layer, and return them."""
    assert model.neck.projection is not None
    root_mean_square = rows.square().mean().sqrt().clamp_min(1e-12)
    rows = rows * (_WEIGHT_SCALE / root_mean_square)
    model.neck.projection.weight.copy_(rows)
    return rows


class Collection(NamedTuple):
    """The images that a head was fitted to without labels, with their sketches and their embeddings by path."""

    samples: list[Sample]
    sketches: Tensor
    embeddings: dict[Path, np.ndarray]


def fit_to_collection(runner: Runner, samples: Sequence[Sample]) -> Collection | None:
    """Fit an untrained head to a sample of the images, without labels. Return it, if the neck has a linear layer."""
    model = runner.model
    chosen = some_of(samples, MAX_SAMPLE)
    views = [View(sample.path) for sample in chosen]
    initialize_pools(runner, views)
    batches = fit_statistics(model, runner.run(views, ["descriptor"], "Describing"))
    sketches, positions = sketch_all(model, batches, fitting_device(model))
    if not positions or model.neck.projection is None:
        return None
    set_projection(model, by_neighbours(sketches, model.neck.out_features))
    runner.processes.copy_from_main(model)

    projection = model.neck.projection.weight.detach().to(sketches)
    vectors = unit(sketches @ projection.T).cpu().numpy()
    read = [chosen[position] for position in positions]
    return Collection(read, sketches, {sample.path: vector for sample, vector in zip(read, vectors, strict=True)})
