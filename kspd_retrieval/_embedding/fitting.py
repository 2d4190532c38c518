"""Starting a model's pools and neck from images."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .._data import Sample, View
from .._models import PooledNet
from .._pooling import unit
from .compression import by_neighbours
from .runner import Outputs, Runner

T = TypeVar("T")
MAX_SAMPLE = 4096
_DESCRIPTORS_FOR_POOLS = 25_088
_IMAGES_FOR_POOLS = 32, 2048  # At least, and at most.
_VALUES_FOR_STATISTICS = 2**26
_IMAGES_FOR_WINDOWS = 512
# The sides of four overlapping windows, as parts of the map's. They avoid its rim, which is mostly background.
_WINDOW_SPANS = ((1 / 7, 4 / 7), (3 / 7, 6 / 7))
# The embedding has unit length, so the weights' scale only sets how fast an optimizer changes them.
_WEIGHT_SCALE = 0.05


def some_of(items: Sequence[T], most: int) -> list[T]:
    """A seeded choice, in a random order, so that any first part of it is a fair sample too."""
    return [items[i] for i in np.random.default_rng(0).permutation(len(items))[:most]]


def fitting_device(model: PooledNet) -> torch.device:
    """The model's own, but for MPS, which has no fp64."""
    device = next(model.parameters()).device
    return torch.device("cpu") if device.type == "mps" else device


def initialize_pools(runner: Runner, views: Sequence[View]) -> None:
    """Fit channel reductions, codebooks and mixtures, identically on every process."""
    model = runner.model
    pools = [*enumerate(model.pools), *([(-1, model.horde.pool)] if model.horde else [])]
    if not (pools := [(stage, pool) for stage, pool in pools if pool.needs_data]):
        return
    positions = runner.preprocessing.height * runner.preprocessing.width // 32**2
    chosen = some_of(views, int(np.clip(_DESCRIPTORS_FOR_POOLS // positions, *_IMAGES_FOR_POOLS)))
    found = runner.collect(chosen, runner.encoder.maps, "Sampling")

    def fit() -> None:
        maps = model.focused({name: tensor.float() for name, tensor in found.tensors.items()})
        for stage, pool in pools:
            pool.initialize(maps[stage].to(runner.processes.device))

    if found.positions:
        runner.processes.from_main(fit)
        runner.processes.copy_from_main(model)


def describe_windows(runner: Runner, views: Sequence[View]) -> Iterator[Tensor]:
    """The descriptors of parts of some of the views' maps."""

    def part(side: int, span: tuple[float, float]) -> slice:
        start = round(side * span[0])
        return slice(start, max(start + 1, round(side * span[1])))

    for batch in runner.run(some_of(views, _IMAGES_FOR_WINDOWS), runner.encoder.maps, "Sampling"):
        for down, across in itertools.product(_WINDOW_SPANS, repeat=2) if batch.positions else ():
            window = {
                name: m if name == "token" else m[:, :, part(m.shape[2], down), part(m.shape[3], across)]
                for name, m in batch.tensors.items()
            }
            yield runner.encode(window, ["descriptor"])["descriptor"]


@torch.no_grad()
def fit_statistics(model: PooledNet, batches: Iterable[Outputs]) -> Iterator[Outputs]:
    """Fit the neck's statistics on the first batches' descriptors. Returns all the batches again, as a stream."""
    batches, first, values = iter(batches), list[Outputs](), 0
    for batch in batches:
        first.append(batch)
        if (values := values + batch.tensors["descriptor"].numel()) >= _VALUES_FOR_STATISTICS:
            break
    if values:
        model.neck.fit_statistics(torch.cat([batch.tensors["descriptor"] for batch in first]))
    return itertools.chain(first, batches)


@torch.no_grad()
def sketch(model: PooledNet, descriptors: Tensor) -> Tensor:
    """What the neck's linear layer takes, or where it has none, what the classifier takes."""
    return model.neck(descriptors) if model.neck.projection is None else model.neck.sketch(descriptors)


def sketch_all(model: PooledNet, batches: Iterable[Outputs], device: torch.device) -> tuple[Tensor, list[int]]:
    """The sketches of the batches' descriptors, on `device`, and the positions of their views."""
    parts, positions = [torch.empty(0, model.neck.sketch_size, device=device)], []
    for batch in batches:
        if batch.positions:
            parts.append(sketch(model, batch.tensors["descriptor"]).to(device))
            positions += batch.positions
    return torch.cat(parts), positions


@torch.no_grad()
def set_projection(model: PooledNet, rows: Tensor) -> Tensor:
    """Make these rows the neck's linear layer, and return them at the scale that they have there."""
    assert model.neck.projection is not None
    rows = rows * (_WEIGHT_SCALE / rows.square().mean().sqrt().clamp_min(1e-12))
    model.neck.projection.weight.copy_(rows)
    return rows


def fit_to_collection(runner: Runner, samples: Sequence[Sample]) -> dict[Path, np.ndarray]:
    """Fit an untrained head on a collection's own images, without labels. Returns the embeddings of those used."""
    model, chosen = runner.model, some_of(samples, MAX_SAMPLE)
    views = [View(sample.path) for sample in chosen]
    initialize_pools(runner, views)
    batches = fit_statistics(model, runner.run(views, ["descriptor"], "Describing"))
    sketches, read = sketch_all(model, batches, fitting_device(model))
    if not read or model.neck.projection is None:
        return {}
    set_projection(model, by_neighbours(sketches, model.neck.out_features))
    runner.processes.copy_from_main(model)
    vectors = unit(sketches @ model.neck.projection.weight.detach().to(sketches).T).cpu().numpy()
    return {chosen[position].path: vector for position, vector in zip(read, vectors, strict=True)}
