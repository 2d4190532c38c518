"""Starting a model's pools and neck from images."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .._data import Sample
from .._models import PooledNet
from .._pooling import unit
from .compression import by_variance
from .feed import Feed, View, collect

T = TypeVar("T")
MAX_FITTED = 4096
_DESCRIPTORS_FOR_POOLS = 25_088
_VALUES_FOR_STATISTICS = 2**26
_IMAGES_FOR_WINDOWS = 512
# The sides of four overlapping windows, as parts of the map's. They avoid its rim, which is mostly background.
_WINDOW_SPANS = ((1 / 7, 4 / 7), (3 / 7, 6 / 7))
# The embedding has unit length, so the weights' scale only sets how fast an optimizer changes them.
_WEIGHT_SCALE = 0.05


def some_of(items: Sequence[T], most: int) -> list[T]:
    """A seeded choice, in a random order, so that any first part of it is a fair sample too."""
    return [items[i] for i in np.random.default_rng(0).permutation(len(items))[:most]]


def initialize_pools(feed: Feed, views: Sequence[View]) -> None:
    """Fit channel reductions, codebooks and mixtures, identically on every process."""
    model = feed.model
    pools = [*enumerate(model.pools), *([(-1, model.horde.pool)] if model.horde else [])]
    if not (pools := [(stage, pool) for stage, pool in pools if pool.needs_data]):
        return
    positions = feed.preprocessing.height * feed.preprocessing.width // 32**2
    chosen = some_of(views, max(32, _DESCRIPTORS_FOR_POOLS // positions))

    def inputs_of_pools(maps: list[Tensor]) -> list[Tensor]:
        focused = model.focused(maps)
        return [focused[stage] for stage, _ in pools]

    maps = collect(feed.apply(inputs_of_pools, chosen, "Sampling"))

    def fit() -> None:
        for (_, pool), sample in zip(pools, maps.tensors if maps.positions else [], strict=False):
            pool.initialize(sample.to(feed.processes.device))

    feed.processes.from_main(fit)
    feed.processes.copy_from_main(model)


def describe_windows(feed: Feed, views: Sequence[View]) -> Iterator[Tensor]:
    """The descriptors of parts of some of the views' maps."""

    def part(side: int, span: tuple[float, float]) -> slice:
        start = round(side * span[0])
        return slice(start, max(start + 1, round(side * span[1])))

    def describe(maps: list[Tensor]) -> list[Tensor]:
        return [
            feed.model.describe([m[:, :, part(m.shape[2], down), part(m.shape[3], across)] for m in maps])
            for down, across in itertools.product(_WINDOW_SPANS, repeat=2)
        ]

    for batch in feed.apply(describe, some_of(views, _IMAGES_FOR_WINDOWS), "Sampling"):
        yield torch.stack(batch.tensors, 1).flatten(0, 1)


@torch.no_grad()
def fit_neck(model: PooledNet, descriptors: Iterable[Tensor], compress: Callable[[Tensor], Tensor]) -> Tensor:
    """Fit the statistics on the first descriptors, and the projection on the sketches of all.

    Returns the sketches, or nothing where there is no projection.
    """
    neck, batches, first = model.neck, iter(descriptors), list[Tensor]()
    for batch in batches:
        first.append(batch)
        if sum(part.numel() for part in first) >= _VALUES_FOR_STATISTICS:
            break
    if not sum(map(len, first)):
        return torch.empty(0, neck.folded)
    neck.fit_statistics(torch.cat(first))
    if neck.projection is None:
        return torch.empty(0, neck.folded)
    sketches = torch.cat([neck.sketch(batch).cpu() for batch in itertools.chain(first, batches)])
    weight = compress(sketches)
    neck.projection.weight.copy_(weight * (_WEIGHT_SCALE / weight.square().mean().sqrt().clamp_min(1e-12)))
    return sketches


def fit_to_collection(feed: Feed, samples: Sequence[Sample]) -> dict[Path, np.ndarray]:
    """Fit an untrained head on a collection's own images, without labels. Returns the embeddings of those used."""
    model, chosen, used = feed.model, some_of(samples, MAX_FITTED), list[int]()
    views = [View(sample.path) for sample in chosen]
    initialize_pools(feed, views)

    def descriptors() -> Iterable[Tensor]:
        for batch in feed.describe(views):
            used.extend(batch.positions)
            yield batch.tensors[0]

    sketches = fit_neck(model, descriptors(), lambda x: by_variance(x, model.neck.out_features))
    feed.processes.copy_from_main(model)
    assert model.neck.projection is not None
    vectors = unit(sketches @ model.neck.projection.weight.detach().cpu().T).numpy()
    return {chosen[position].path: vector for position, vector in zip(used, vectors, strict=True)}
