"""Fitting the head of a user's own model, as a run does before its first step."""

from typing import TypeVar

import torch
from torch import nn

from .._console import say, some
from .._data import (
    DataSource,
    Sample,
    classes_of,
    find_scenes,
    in_scenes,
    labelled,
    read_data,
    require_real_classes,
)
from .._distributed import Processes
from .._embedding import Runner, fit_to_collection, unreadable
from .._errors import KSPDError
from .._models import PooledNet, load_model
from .._recognition import fit_as_it_is

M = TypeVar("M", bound=nn.Module)


def _training_images(data: DataSource, processes: Processes) -> list[Sample]:
    dataset = read_data(data)
    if len(dataset.classes) > 1:
        require_real_classes(dataset)
    samples = [*dataset.split("train"), *dataset.split(None)]
    damaged = unreadable(samples, processes)
    readable = [sample for sample in samples if sample.path not in damaged]
    if not readable:
        raise KSPDError(f"{dataset.root} has no readable training image. Give a folder of images, or one with train/.")
    return readable


def _name_classes(model: PooledNet, classes: list[str]) -> None:
    """A classifier that already has these classes keeps its order. Any other is resized and renamed."""
    if not model.num_classes or set(model.classes or ()) == set(classes):
        return
    if model.num_classes != len(classes):
        say(f"The classifier had {model.num_classes:,} outputs, and now has {len(classes):,}: {some(classes)}.")
        model.reset_classifier(len(classes))
    model.pretrained_cfg["label_names"] = classes


def fit_head(model: M, data: DataSource) -> M:
    """Fit a model's head to your images, in place and without gradient steps.

    This is how `kspd train` starts, too. It runs on the model's device. The backbone, the layers
    that are pooled, the dtype and the training mode stay as they are.

    Args:
        model: A model from `swap_pool`, `load_model` or `timm.create_model("kspd_...")`.
        data: DATA. If it has splits, only `train` is used. With two classes or more, the classifier
            is fitted too, and `model.classes` names its outputs. A classifier of the wrong size is
            replaced, so create your optimizer after this call.

    Returns:
        The same model.

    Raises:
        KSPDError: If `model` is not a kspd model, or `data` has no readable training image.

    Example:
        >>> model = kr.swap_pool(timm.create_model("resnet18", pretrained=True), num_classes=5)
        >>> kr.fit_head(model, "photos").classes[:2]
        ['Golden-Delicious', 'Granny-Smith']
    """
    if not isinstance(model, nn.Module):
        raise KSPDError(f"fit_head changes a model in place, and {model!r} is none. Give it load_model({model!r}).")
    target = load_model(model)
    processes = Processes.single(next(target.parameters()).device)
    samples = _training_images(data, processes)
    with torch.random.fork_rng(devices=[]):
        fitted = load_model(target, copy=True)  # A runner changes its model's dtype and layout.
        runner = Runner.of(fitted, processes)
        if len(classes_of(samples)) < 2:
            fit_to_collection(runner, samples)
        else:
            samples = labelled(samples)
            _name_classes(fitted, classes_of(samples))
            fit_as_it_is(runner, in_scenes(samples, find_scenes(samples).numbers.tolist()))
        if target.num_classes != fitted.num_classes:
            target.reset_classifier(fitted.num_classes)
    head = {name: value for name, value in fitted.state_dict().items() if not name.startswith("backbone.")}
    target.load_state_dict(head, strict=False)
    target.held_out = fitted.held_out
    if fitted.classes:
        target.pretrained_cfg["label_names"] = fitted.classes
    return model
