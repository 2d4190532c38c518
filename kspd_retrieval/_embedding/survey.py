"""Describes a sample of images in many ways at once, from one pass of the backbone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._data import View
from .._models import Encoder, LearnedFocus, Neck, Origin, on_grid_of, saliency, strength, substituted
from .._pooling import Pool, create_pool
from .fitting import fitting_device, some_of
from .focusing import FocusLearner
from .runner import Outputs, Runner

_IMAGES_FOR_POOLS, _FEWEST_IMAGES_FOR_POOLS = 128, 32
_VALUES_FOR_POOLS = 2**26
_VALUES_IN_A_PASS = 2**27  # Of descriptors.
_IMAGES_FOR_FOCUS = 768
_COLUMNS_IN_A_BLOCK = 2**14

Maps = dict[Any, Tensor]  # The backbone's outputs, by their `Origin`.


class Part(NamedTuple):
    """A layer's map, or the token, and what it is weighted by: "learned", "attention", a layer's strength, or None."""

    origin: Origin
    focus: int | str | None


class Survey:
    """Computes the Gram matrices of `parts` over `views`, with the pool and the norm of the runner's model.

    `caching` is as for `choose`. Every process must make the same calls.
    """

    def __init__(
        self, runner: Runner, parts: Sequence[Part], views: Sequence[View], caching: Callable[[Runner, int], Runner]
    ) -> None:
        self._model = model = runner.model
        self._parts, self._views = parts, views
        backbone = model.backbone
        if backbone.indices:
            backbone = backbone.with_layers([*{part.origin for part in parts if isinstance(part.origin, int)}])
        wide: Any = substituted(model, {model.backbone: backbone})
        uncached = replace(runner, encoder=Encoder(wide, runner.encoder.precision), half=None)
        # Maps are large, and every process gets those of the whole batch.
        batch_size = max(1, runner.batch_size // runner.processes.count)
        self._runner = replace(caching(uncached, len(views)), batch_size=batch_size)
        self._runner.source.prepare(views)

        values = sum(x.numel() for x in uncached.encode(uncached.blank(1), backbone.outputs).values())
        count = min(_IMAGES_FOR_POOLS, max(_FEWEST_IMAGES_FOR_POOLS, _VALUES_FOR_POOLS // values))
        some = Outputs.joined(self._runner.run_checked(some_of(views, count), backbone.outputs, "Sampling"))
        self._some = self._by_origin(some)

    def _by_origin(self, batch: Outputs) -> Maps:
        origins, device = self._runner.model.backbone.origins, self._runner.processes.device
        return {origins[name]: tensor.to(device).float() for name, tensor in batch.tensors.items()}

    def _batches(self, count: int, read: list[int]) -> Iterator[Maps]:
        """Yield the outputs for the first `count` views, and add the positions of the readable ones to `read`."""
        for batch in self._runner.run_checked(self._views[:count], self._runner.encoder.maps, "Choosing"):
            read += batch.positions
            yield self._by_origin(batch)

    def learn_focus(self, guide: Origin, targets: np.ndarray, scenes: np.ndarray) -> Tensor:
        """Return the coefficients of a focus on the layer `guide`. The arrays have an entry for each view."""
        device, read = fitting_device(self._model), list[int]()
        maps = (batch[guide].to(device) for batch in self._batches(_IMAGES_FOR_FOCUS, read))
        learner = FocusLearner.read(self._some[guide].to(device), maps)
        coefficients = self._runner.processes.from_main(lambda: learner.learn(targets[read], scenes[read]).cpu())
        return coefficients.to(self._runner.processes.device)

    def grams(self, guide: Origin, coefficients: Tensor | None) -> tuple[dict[Part, Tensor], list[int]]:
        """Return each part's Gram matrix, and the positions of the views that its rows stand for."""
        learned = LearnedFocus(0)
        if coefficients is not None:
            learned.coefficients = coefficients

        def focused(maps: Maps, parts: Sequence[Part]) -> Iterator[Tensor]:
            weights: dict[object, Tensor] = {}
            for origin, focus in parts:
                if focus is not None and focus not in weights:
                    if focus == "learned":
                        weights[focus] = learned(maps[guide])
                    else:
                        weights[focus] = saliency(maps) if focus == "attention" else strength(maps[focus])
                yield maps[origin] if focus is None else maps[origin] * on_grid_of(maps[origin], weights[focus])

        pools = list(map(self._pool_for, focused(self._some, self._parts)))
        size = max(pool.out_features for pool in pools if pool)
        at_once = max(1, _VALUES_IN_A_PASS // (size * len(self._views)))
        grams, rows = {}, {}
        for start in range(0, len(pools), at_once):
            parts, read = self._parts[start : start + at_once], list[int]()
            described = [
                [pool(x) if pool else x for pool, x in zip(pools[start:], focused(maps, parts), strict=False)]
                for maps in self._batches(len(self._views), read)
            ]
            for part, batches in zip(parts, zip(*described, strict=True), strict=True):
                grams[part], rows[part] = self._gram(torch.cat(batches)), read
        common = sorted(set.intersection(*map(set, rows.values())))  # An image may have gone between two passes.
        kept = {part: np.flatnonzero(np.isin(read, common)) for part, read in rows.items()}
        return {part: gram[kept[part]][:, kept[part]] for part, gram in grams.items()}, common

    def _pool_for(self, maps: Tensor) -> Pool | None:
        if maps.ndim == 2:  # The token.
            return None
        head = self._model.head
        pool = create_pool(head.pool, maps.shape[1], **head.pool_options).to(maps.device).eval()
        if pool.needs_data:
            pool.initialize(maps)
        return pool

    def _gram(self, descriptors: Tensor) -> Tensor:
        neck = Neck([descriptors.shape[1]], self._model.head.norm, 0, 0).to(descriptors.device).eval()
        neck.fit_statistics(descriptors)
        (normalised,) = neck.normalised(descriptors)
        # In fp32 the matrix of a short descriptor would have negative eigenvalues.
        blocks = (block.to(fitting_device(self._model)).double() for block in normalised.split(_COLUMNS_IN_A_BLOCK, 1))
        return functools.reduce(torch.add, (block @ block.T for block in blocks))
