"""From a recipe to its data, model and runner. What a user can get wrong is refused here, before the slow work."""

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import timm
import torch

from .._console import warn_once
from .._data import (
    Augmentation,
    Data,
    PixelSource,
    Splits,
    Transform,
    classes_of,
    fit_to_measure,
    read_data,
    split_by_protocol,
    why_no_classes,
)
from .._distributed import Processes, cpu_capabilities
from .._embedding import Cache, Runner, cached, unreadable
from .._errors import KSPDError
from .._models import Encoder, Name, PooledNet, cut_before, front_layers
from .losses import require_loss
from .objective import Objective
from .optimizer import require_optimizer
from .recipe import Recipe

Caches = dict[tuple[Hashable, frozenset[tuple[Name, int]]], Runner]
"""From a frozen backbone, and the outputs of it that are stored with the layer of each, to the runner that has them."""


def read_splits(recipe: Recipe, split: str | None = None) -> Splits:
    """With `split`, its images are all the data there is."""
    if recipe.data.root is None:
        raise KSPDError("The recipe names no data. Add data.root=FOLDER.")
    root, settings = recipe.data.root, recipe.data
    columns = {str(role): name for role, name in settings.columns.items()}
    dataset = fit_to_measure(read_data(Data(root, columns, settings.depth, settings.drop_copies), split))
    if len(dataset.classes) == 1 and (cause := why_no_classes(dataset)):
        raise KSPDError(f"Training needs two classes or more. {cause}")
    if split is not None:
        dataset = replace(
            dataset, samples=[replace(sample, split=None, role=None, scene=None) for sample in dataset.samples]
        )
    splits = split_by_protocol(dataset, recipe.data.protocol)
    require_classes(splits, recipe)
    return splits


def require_classes(splits: Splits, recipe: Recipe) -> None:
    if (count := len(classes_of(splits.train))) < 2:
        half = " The unseen protocol trains on half of the classes." if recipe.data.protocol == "unseen" else ""
        raise KSPDError(
            f"Training needs two classes or more, and {recipe.data.root} gives {count}. "
            f"Put each class in a sub-folder of it, or of its train/.{half}"
        )


def without_unreadable(splits: Splits, recipe: Recipe, processes: Processes) -> Splits:
    damaged = unreadable([*splits.train, *splits.val, *splits.test], processes)
    kept = Splits(*([s for s in part if s.path not in damaged] for part in splits.parts))
    require_classes(kept, recipe)
    return kept


def build_model(recipe: Recipe, splits: Splits) -> PooledNet:
    classes = classes_of(splits.train)
    settings: dict[str, Any] = recipe.model.model_dump()
    if recipe.train.method == "svm":
        if not settings["embed_dim"]:
            raise KSPDError("The svm method keeps model.embed_dim principal components. Set it above 0.")
        # Standardising as many components as images would make all the images equally far apart.
        settings["embed_dim"] = min(settings["embed_dim"], max(len(classes), len(splits.train) // 2))
    classifies = recipe.loss.softmax > 0 or recipe.train.method == "svm"
    overlay = recipe.data.model_dump(include={"crop_pct", "crop_mode"}, exclude_none=True)
    torch.manual_seed(recipe.train.seed)
    model: Any = timm.create_model(
        "kspd_net",
        num_classes=len(classes) if classifies else 0,
        img_size=recipe.data.image_size,
        pretrained_cfg_overlay=overlay | ({"label_names": classes} if classifies else {}),
        **settings,
    )
    model.set_grad_checkpointing(recipe.train.grad_checkpointing)
    return model.eval()


def _convolutions_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def precision_of(recipe: Recipe, device: torch.device) -> str:
    """`auto` follows `accelerate launch --mixed_precision`, and otherwise the hardware."""
    if recipe.train.precision == "fp16" and device.type == "cpu":
        raise KSPDError("train.precision=fp16 needs a GPU. On the CPU use bf16 or fp32.")
    if recipe.train.precision == "fp32" and device.type == "cuda" and _convolutions_use_tf32():
        warn_once("torch lets convolutions round to TF32. For true fp32, set torch.backends.cudnn.allow_tf32 = False.")
    if recipe.train.precision != "auto":
        return recipe.train.precision
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched == "bf16" or (launched == "fp16" and device.type != "cpu"):
        return launched
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and cpu_capabilities().get("avx512_bf16") else "fp32"


def augmentation_of(recipe: Recipe, transform: Transform | None) -> Augmentation:
    data = recipe.data
    augmentation = Augmentation(data.auto_augment, data.color_jitter, data.erasing, transform)
    if augmentation and not (data.augment == "crop" and recipe.train.epochs):
        raise KSPDError(
            "Augmentations apply only to the random crops of fine-tuning. "
            "Set data.augment=crop, and train.epochs above 0."
        )
    if transform is not None and not callable(transform):
        raise KSPDError(f"transform takes a function from a PIL image to a PIL image, not {transform!r}.")
    if augmentation:
        augmentation(np.zeros((64, 64, 3), np.uint8), seed=0)  # A mistake must not wait for stage two.
    return augmentation


def build_runner(
    model: PooledNet,
    recipe: Recipe,
    splits: Splits,
    processes: Processes,
    caches: Caches,
    transform: Transform | None = None,
) -> Runner:
    """With no random crops, the backbone's frozen front runs once for each view, and `caches` keeps that."""
    settings, precision = recipe.train, precision_of(recipe, processes.device)
    runner = Runner.of(model, processes, precision)
    source = PixelSource(runner.preprocessing, processes, recipe.data.workers, augmentation_of(recipe, transform))
    runner = replace(runner, source=source, half=None)  # A trial of fp16 would not hold once the weights have moved.
    if not settings.cache or (recipe.data.augment == "crop" and settings.epochs):
        return runner
    stored = model.backbone.layers_of_outputs
    if settings.stage_count != 0:
        probe = torch.randn(1, *model.pretrained_cfg["input_size"], device=processes.device)
        if (cut := cut_before(model.backbone, settings.stage_count, probe)) is None:
            if front_layers(model.backbone, settings.stage_count):
                warn_once(f"{recipe.model.backbone} cannot be cut in two, so its frozen stages run in every epoch.")
            return runner
        runner, stored = replace(runner, encoder=Encoder(model, precision, cut)), {"front": cut.stage}

    backbone = recipe.model.backbone, recipe.model.pretrained or settings.seed, runner.preprocessing, precision
    needed = frozenset(stored.items())
    for (its_backbone, held), holder in caches.items():
        if its_backbone == backbone and held >= needed:
            return runner.reading(holder.source, holder.batch_size)
    views = len(splits.train) * len(recipe.data.flips) + len(splits.val) + len(splits.test)
    caches[backbone, needed] = cached(runner, list(stored), Cache(processes), views)
    return caches[backbone, needed]


def build_objective(model: PooledNet, recipe: Recipe, splits: Splits) -> tuple[Objective, int]:
    """The objective, and how many images of one class come together in a batch."""
    settings = recipe.train
    require_optimizer(settings.optimizer)
    for name in recipe.loss.metric:  # A misspelt one with the weight 0 would leave the real one on.
        require_loss(name)
    sizes = Counter(sample.label for sample in splits.train)
    objective = Objective(model, recipe, len(sizes))
    metrics: list[Any] = list(objective.metrics.values())
    if not metrics and not recipe.loss.softmax:
        raise KSPDError("Every loss has the weight 0. Raise loss.softmax, or add a metric loss.")
    if recipe.model.horde is not None and all(metric.on_maps for metric in metrics):
        raise KSPDError("HORDE applies the metric loss to each order, and the recipe has none on embeddings. Add one.")
    for name, loss in recipe.metric_losses.items():
        if 0 < loss.memory < settings.batch_size:
            raise KSPDError(f"The memory of {name} is smaller than a batch. Raise it to {settings.batch_size} or more.")
    if not (paired := [name for name, m in zip(objective.metrics, metrics, strict=True) if m.needs_pairs]):
        return objective, 1
    if max(sizes.values()) < 2:
        raise KSPDError(
            f"No class has two images, so {paired[0]} has no positive pair to learn from. "
            f"Add images, or drop that loss with loss.metric.{paired[0]}.weight=0."
        )
    # A batch needs a second class for its negatives.
    if (per_class := min(settings.per_class, settings.batch_size // 2)) < 2:
        raise KSPDError(
            f"{paired[0]} needs pairs. Set train.per_class to 2 or more, and train.batch_size to 4 or more."
        )
    return objective, per_class
