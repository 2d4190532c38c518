"""Building the splits, model, runner and objective that a recipe describes.

A mistake in the recipe is refused here, before any slow work starts.
"""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from .._console import say, warn, warn_once
from .._data import (
    Augmentation,
    Data,
    Sample,
    Scenes,
    Splits,
    Transform,
    classes_of,
    describe_scenes,
    find_scenes,
    fit_to_measure,
    read_data,
    size_for,
    split_by_protocol,
    why_no_classes,
)
from .._distributed import Processes, cpu_capabilities
from .._embedding import Choice, MapCaches, Runner, choose, unreadable
from .._errors import KSPDError
from .._models import Encoder, PooledNet, cut_before, front_layers, new_model
from .going_on import model_to_go_on
from .losses import require_loss
from .objective import Objective
from .optimizer import require_optimizer
from .recipe import Recipe


@dataclass
class Caches:
    """What jobs on one frozen backbone share: its outputs, and the choices that were made from them."""

    maps: MapCaches = field(default_factory=MapCaches)
    choices: dict[Hashable, Choice] = field(default_factory=dict)


def read_splits(recipe: Recipe, split: str | None = None) -> Splits:
    """Read the recipe's data, and divide it as the recipe's protocol says.

    Args:
        split: Use only this split of the data, and treat it as data that has no splits.
    """
    settings = recipe.data
    if settings.root is None:
        raise KSPDError("The recipe names no data. Add data.root=FOLDER.")
    columns = {str(role): name for role, name in settings.columns.items()}
    drop_copies = None if settings.drop_copies == "auto" else settings.drop_copies
    data = Data(settings.root, columns, settings.depth, drop_copies)
    dataset = fit_to_measure(read_data(data, split))
    if len(dataset.classes) == 1:
        cause = why_no_classes(dataset)
        if cause:
            raise KSPDError(f"Training needs two classes or more. {cause}")
    if split is not None:
        unsplit = [replace(sample, split=None, role=None) for sample in dataset.samples]
        dataset = replace(dataset, samples=unsplit)
    splits = split_by_protocol(dataset, settings.protocol)
    _require_two_classes(splits, recipe)
    return splits


def _require_two_classes(splits: Splits, recipe: Recipe) -> None:
    count = len(classes_of(splits.train))
    if count < 2:
        message = (
            f"Training needs two classes or more, and {recipe.data.root} gives {count}. "
            "Put each class in its own sub-folder, there or under train/."
        )
        if recipe.data.protocol == "unseen":
            message += " The unseen protocol trains on half of the classes."
        raise KSPDError(message)


def without_unreadable(splits: Splits, recipe: Recipe, processes: Processes) -> Splits:
    """Returns the splits without the images that cannot be read."""
    damaged = unreadable([*splits.train, *splits.val, *splits.test], processes)

    def readable(samples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in samples if sample.path not in damaged]

    kept = Splits(readable(splits.train), readable(splits.val), readable(splits.test))
    _require_two_classes(kept, recipe)
    return kept


def scenes_of_training(splits: Splits, processes: Processes) -> Scenes:
    """Find the scenes of the training images, and say what was found."""
    scenes = find_scenes(splits.train, processes)
    say(f"Scenes among the {len(splits.train):,} training images: {describe_scenes(scenes.count, scenes.joined_by)}.")
    if 2 * scenes.one_place > len(classes_of(splits.train)):
        warn(
            f"{scenes.one_place:,} classes each seem to have been photographed in one place. The model may learn the "
            "places, and no image that is held out can show that. Add photographs from other places."
        )
    return scenes


def build_model(recipe: Recipe, splits: Splits, choice: Choice | None = None) -> PooledNet:
    """Create the recipe's model, in evaluation mode. It seeds torch with the recipe's seed."""
    classes = classes_of(splits.train)
    if recipe.train.start_from:
        return model_to_go_on(recipe, classes)
    choice = choice or Choice()
    settings = recipe.model.settings | choice.settings
    if recipe.train.method == "svm":
        if not settings["embed_dim"]:
            raise KSPDError("The svm method keeps model.embed_dim principal components. Set model.embed_dim above 0.")
        # Standardising as many components as there are images would put all the images equally
        # far apart.
        most_components = max(len(classes), len(splits.train) // 2)
        settings["embed_dim"] = min(settings["embed_dim"], most_components)
    classifies = recipe.loss.softmax > 0 or recipe.train.method == "svm"
    overlay = recipe.data.model_dump(include={"crop_pct", "crop_mode"}, exclude_none=True)
    if recipe.data.crop_mode == "border":
        overlay.setdefault("crop_pct", 1.0)
    if classifies:
        overlay["label_names"] = classes
    size = recipe.data.image_size
    if size == "auto":
        size = size_for(recipe.model.backbone, [*splits.train, *splits.val])
    torch.manual_seed(recipe.train.seed)
    model = choice.apply(new_model(settings, size, overlay, recipe.train.seed))
    model.set_grad_checkpointing(recipe.train.grad_checkpointing)
    return model


def _convolutions_use_tf32() -> bool:
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def precision_of(recipe: Recipe, device: torch.device) -> str:
    """The backbone's precision: "fp32", "bf16" or "fp16".

    "auto" follows `accelerate launch --mixed_precision` if that is set, and otherwise the hardware.
    """
    precision = recipe.train.precision
    if precision == "fp16" and device.type == "cpu":
        raise KSPDError("train.precision=fp16 needs a GPU. On the CPU use bf16 or fp32.")
    if precision == "fp32" and device.type == "cuda" and _convolutions_use_tf32():
        warn_once("torch lets convolutions round to TF32. For true fp32, set torch.backends.cudnn.allow_tf32 = False.")
    if precision != "auto":
        return precision
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched == "bf16" or (launched == "fp16" and device.type != "cpu"):
        return launched
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and cpu_capabilities().get("avx512_bf16"):
        return "bf16"
    return "fp32"


def augmentation_of(recipe: Recipe, transform: Transform | None) -> Augmentation:
    """The recipe's augmentations together with the user's transform, checked on a blank image."""
    data = recipe.data
    augmentation = Augmentation(data.auto_augment, data.color_jitter, data.erasing, transform)
    if augmentation and not _has_random_crops(recipe):
        raise KSPDError(
            "Augmentations apply only to the random crops of fine-tuning. "
            "Set data.augment=crop, and train.epochs above 0."
        )
    if transform is not None and not callable(transform):
        raise KSPDError(f"transform takes a function from a PIL image to a PIL image, not {transform!r}.")
    if augmentation:
        # Try it now, so that a mistake does not wait until fine-tuning starts.
        augmentation(np.zeros((64, 64, 3), np.uint8), seed=0)
    return augmentation


def _has_random_crops(recipe: Recipe) -> bool:
    return recipe.data.augment == "crop" and recipe.train.epochs > 0


def _weights_of(recipe: Recipe) -> Hashable:
    """The seed determines the backbone's weights only if they are not pretrained."""
    return (
        recipe.train.start_from or recipe.model.backbone,
        "pretrained" if recipe.model.pretrained else recipe.train.seed,
    )


def choice_for(recipe: Recipe, splits: Splits, processes: Processes, caches: Caches) -> Choice:
    """Choose what the recipe leaves open, from the training images and the backbone as it is before any training."""

    def caching(runner: Runner, views: int) -> Runner:
        return caches.maps.reading(runner, views, _weights_of(recipe)) if recipe.train.cache else runner

    if recipe.train.start_from:
        return Choice()
    paths = tuple(sample.path for sample in splits.train)
    key = _weights_of(recipe), recipe.model.model_dump_json(), recipe.data.model_dump_json(), paths
    if key not in caches.choices:
        precision = precision_of(recipe, processes.device)
        runner = Runner.of(build_model(recipe, splits), processes, precision, recipe.data.workers)
        caches.choices[key] = choose(runner, splits.train, recipe.model.freedom, caching, recipe.fitting.unseen)
    return caches.choices[key]


def build_runner(
    model: PooledNet,
    recipe: Recipe,
    splits: Splits,
    processes: Processes,
    caches: Caches,
    transform: Transform | None = None,
) -> Runner:
    """Create the runner that a job trains with.

    Without random crops, the backbone's frozen layers see the same views in every epoch. The runner
    then reads their outputs from a cache, which it takes from `caches` or adds to them.
    """
    settings = recipe.train
    precision = precision_of(recipe, processes.device)
    augmentation = augmentation_of(recipe, transform)
    runner = Runner.of(model, processes, precision, recipe.data.workers, augmentation)
    # On a GPU, `half` switches to fp16 after one check, which changed weights would invalidate.
    runner = replace(runner, half=None)
    if not settings.cache or _has_random_crops(recipe):
        return runner

    # With a wholly frozen backbone, its final outputs are cached. Otherwise the backbone is cut
    # before its first trained stage, and the output of the frozen front is cached.
    if settings.stage_count is None or (settings.stage_count and settings.epochs):
        probe = torch.randn(1, *model.pretrained_cfg["input_size"], device=processes.device)
        cut = cut_before(model.backbone, settings.stage_count, probe)
        if cut is None:
            if front_layers(model.backbone, settings.stage_count):
                warn_once(f"{recipe.model.backbone} cannot be cut in two, so its frozen stages run in every epoch.")
            return runner
        runner = replace(runner, encoder=Encoder(model, precision, cut))

    view_count = len(recipe.views_of(splits.train)) + len(splits.val) + len(splits.test)
    return caches.maps.reading(runner, view_count, _weights_of(recipe))


def build_objective(model: PooledNet, recipe: Recipe, splits: Splits) -> Objective:
    """Check the recipe's optimizer and losses, and create the objective."""
    settings = recipe.train
    require_optimizer(settings.optimizer)
    # Check the losses with weight 0 too. A misspelt one would leave the intended loss turned on.
    for name in recipe.loss.metric:
        require_loss(name)
    class_count = len({sample.label for sample in splits.train})
    objective = Objective(model, recipe, class_count)
    metrics = list(objective.metrics.values())
    if not metrics and not recipe.loss.softmax:
        raise KSPDError("Every loss has the weight 0. Raise loss.softmax, or add a metric loss.")
    if recipe.model.horde is not None and all(metric.on_maps for metric in metrics):
        raise KSPDError(
            "HORDE applies the recipe's metric losses to each of its orders, "
            "but the recipe has no metric loss on embeddings. Add one."
        )
    for name, loss in recipe.metric_losses.items():
        if 0 < loss.memory < settings.batch_size:
            raise KSPDError(f"The memory of {name} is smaller than a batch. Raise it to {settings.batch_size} or more.")
    return objective


def images_per_class(objective: Objective, recipe: Recipe, splits: Splits) -> int:
    """How many images of one class to place together in a batch: 1, unless a loss needs pairs."""
    pair_losses = [name for name, metric in objective.metrics.items() if metric.needs_pairs]
    if not (pair_losses and recipe.has_epochs):
        return 1
    name = pair_losses[0]
    class_sizes = Counter(sample.label for sample in splits.train)
    if max(class_sizes.values()) < 2 and not recipe.data.views:
        raise KSPDError(
            f"No class has two images, so {name} has no positive pair to learn from. "
            f"Add images, or drop that loss with loss.metric.{name}.weight=0."
        )
    # One class may fill at most half of a batch, since its negatives come from another class.
    per_class = min(recipe.train.per_class, recipe.train.batch_size // 2)
    if per_class < 2:
        raise KSPDError(
            f"{name} needs pairs of images from one class. "
            "Set train.per_class to 2 or more, and train.batch_size to 4 or more."
        )
    return per_class
