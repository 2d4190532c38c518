"""Fits a head to labelled images with no recipe and no run, as `kspd train` does on a frozen backbone."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from .._data import Sample, announce_views, classes_of, size_for, views_of
from .._distributed import Processes
from .._embedding import (
    WHITENING,
    Cache,
    Freedom,
    MapCaches,
    Runner,
    cached,
    choose,
    embed_samples,
    fit_to_classes,
    initialize_pools,
    sample_for_pools,
)
from .._models import DEFAULT_HEAD, WHOLE_PICTURE, ImageSize, PooledNet, new_model
from .holding_out import MOST_CROSS_VALIDATED, Fitting, cross_validate

_FITTING = Fitting(flips=(False, True), synthetic="auto", whitening=WHITENING, unseen=False)


def _fit(runner: Runner, samples: Sequence[Sample], caches: MapCaches) -> Runner:
    """Fit the pools, the neck and the classifier. Return a runner that has the images' descriptors."""
    model = runner.model
    numbers = {name: number for number, name in enumerate(model.classes or classes_of(samples))}
    views, owners = views_of(samples, _FITTING.flips, _FITTING.synthetic)
    targets = np.array([numbers[sample.label or ""] for sample in samples])[owners]
    announce_views(views)

    # Maps are large. They are kept only for the views that the choice and the pools have needed.
    maps, descriptors = caches.reading(runner, len(sample_for_pools(runner, views))), Cache(runner.processes)
    initialize_pools(maps, views)
    cached(maps, ["descriptor"], descriptors, len(views)).source.prepare(caches.views_in(maps))
    described = cached(runner, ["descriptor"], descriptors, len(views))
    fit_to_classes(described, views, targets, _FITTING.whitening)
    runner.processes.copy_from_main(model)
    if model.neck.projection is not None and model.horde is None and len(samples) <= MOST_CROSS_VALIDATED:
        cross_validate(described, samples, _FITTING)
    return described


def fit_as_it_is(runner: Runner, samples: Sequence[Sample]) -> None:
    """Fit the head of the runner's model, and keep its layers and its kind of focus. The samples have their scenes."""
    runner, caches = replace(runner, half=None), MapCaches()
    choose(runner, samples, Freedom(), caches.reading).apply(runner.model)
    _fit(runner, samples, caches)


def chosen_and_fitted(
    backbone: str, samples: Sequence[Sample], image_size: ImageSize | None, processes: Processes
) -> tuple[PooledNet, dict[Path, np.ndarray]]:
    """Choose and fit a head for a pretrained backbone. Return the model, and the embeddings of the samples."""
    settings = {"backbone": backbone, "pretrained": True, "head": DEFAULT_HEAD}
    size, overlay = size_for(backbone, samples, image_size), WHOLE_PICTURE | {"label_names": classes_of(samples)}
    caches = MapCaches()
    with torch.random.fork_rng(devices=[]):
        model = new_model(settings, size, overlay)
        choice = choose(Runner.of(model, processes), samples, Freedom(layers=True, focus=True), caches.reading)
        choice.announce()
        model = choice.apply(new_model(settings | choice.settings, size, overlay))
        described = _fit(replace(Runner.of(model, processes), half=None), samples, caches)
    embedded = embed_samples(described, samples, [])
    return model, {each.path: vector for part, rows in embedded for each, vector in zip(part, rows, strict=True)}
