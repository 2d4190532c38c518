"""Training into a run's folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .._console import recording_warnings, say
from .._data import (
    DataSource,
    Sample,
    Splits,
    Transform,
    announce_views,
    as_data,
    classes_of,
    hold_out,
    in_scenes,
    queries_and_gallery_of,
    scene_numbers,
    scenes_of_queries,
    views_to_fit,
)
from .._distributed import Processes
from .._embedding import Cache, Choice, Runner
from .._files import StrPath, absolute, write_text
from .._models import save_model
from .._recognition import cross_validate, validate
from .._reports import Figures, counted
from .._search import Evaluation, can_rank, measure
from .._training import (
    Caches,
    Job,
    Log,
    Recipe,
    as_toml,
    choice_for,
    going_on,
    load_recipe,
    read_splits,
    scenes_of_training,
    tracking,
    validation_of_start,
    with_data,
    without_learned_validation,
    without_unreadable,
)
from . import run_folder
from .folders import claimed
from .measuring import figures_of, warn_of_shared_scenes
from .run_report import History, Run, as_page

_NOT_MEASURED = (
    "Nothing was measured. DATA has no test split, and no scene could be held out of a class that has another. "
    "Add photographs of other scenes, or a test split. With gradient steps, data.val_fraction must be above 0."
)
_METRICS, _REPORT = "metrics.json", "report.html"


def queries_and_gallery(whole: Splits, held_out: Splits) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Choose what a finished run is measured on: the test split, or else the validation split.

    Args:
        whole: The splits as the data has them.
        held_out: The same, after validation images were taken from the training ones.
    """
    if whole.test:
        return queries_and_gallery_of(whole.test, whole.train)
    return queries_and_gallery_of(held_out.val, held_out.train)


def final_evaluation(runner: Runner, whole: Splits, held_out: Splits) -> Evaluation | None:
    queries, gallery = queries_and_gallery(whole, held_out)
    return measure(runner, queries, gallery) if can_rank(queries, gallery) else None


def _has_folds(recipe: Recipe, splits: Splits) -> bool:
    """Folds cannot be held out of a backbone that has already learned their images."""
    return recipe.cross_validates(len(splits.train)) and not validation_of_start(recipe)


def _splits_for(recipe: Recipe, images: Splits, scenes: Sequence[int] | None) -> Splits:
    images = replace(images, train=in_scenes(images.train, scenes))
    if scenes is not None and _has_folds(recipe, images):
        return images
    held = hold_out(images, recipe.data.protocol, recipe.data.val_fraction, recipe.train.seed)
    return held if images.val else without_learned_validation(recipe, held)


def _chosen(
    recipe: Recipe, splits: Splits, processes: Processes, transform: Transform | None, folder: Path
) -> tuple[Job, Choice]:
    """Create the run's job. A resumed run keeps its choice, which another machine might make otherwise."""
    caches = Caches()
    choice = processes.from_main(run_folder.stored_choice, folder)
    if choice is None:
        choice = choice_for(recipe, splits, processes, caches)
        processes.from_main(run_folder.store_choice, folder, choice)
    choice.announce()
    return Job(recipe, splits, processes, caches, transform, choice), choice


def _summary(job: Job) -> str:
    model = job.recipe.model
    splits = job.splits
    parts = {"training": splits.train, "validation": splits.val, "the test": splits.test}
    sizes = {purpose: (len(part), len(set(scene_numbers(part)))) for purpose, part in parts.items() if part}
    images = "; ".join(counted(*size, f"for {purpose}") for purpose, size in sizes.items())
    classes = len(classes_of(splits.train))
    _, height, width = job.model.pretrained_cfg["input_size"]
    source = f"{model.backbone} at {height} x {width} px"
    return f"a model of {classes:,} classes, from {source} with {model.pool} pooling. Images: {images}."


def _hardware(job: Job) -> str:
    processes = job.runner.processes
    device = processes.device.type
    line = f"Device: {device}, in {job.runner.encoder.precision}. Processes: {processes.count}."
    if device == "cpu":
        line += f" Threads in each: {torch.get_num_threads()}."
    return line


def _finish(job: Job, folder: Path, log: Log) -> tuple[History, list[Evaluation]]:
    """Train and store the model, unless that is done. Returns the history, and the folds of any cross-validation."""
    processes, splits = job.runner.processes, job.splits
    has_folds, descriptors = _has_folds(job.recipe, splits), Cache(processes)
    weights = processes.from_main(lambda: run_folder.finished_model(folder))
    if weights is None:
        say(f"Training {_summary(job)}")
        say(_hardware(job))
        announce_views(job.recipe.views_of(splits.train))
        history = job.run(folder, descriptors if has_folds else None, log)
    else:
        say(f"The run in {folder} has finished. Measuring its model again.")
        job.model.load_state_dict(weights)
        history = processes.from_main(lambda: run_folder.finished_history(folder))

    job.runner.encoder.eval()
    folds = []
    if has_folds and (weights is None or not (splits.val or splits.test)):
        folds = cross_validate(job.describing(descriptors), splits.train, job.recipe.fitting)
    elif weights is None:
        validate(job.describing(descriptors), splits, job.recipe.fitting)
    if weights is None:
        processes.from_main(lambda: save_model(job.model, folder / run_folder.MODEL))
    return history, [fold for fold in folds if fold.outcomes]


def _figures(job: Job, images: Splits, final: Evaluation | None, folds: Sequence[Evaluation]) -> Figures:
    if final is None and not folds:
        return Figures({}, {}, _NOT_MEASURED)
    if final is None:
        scenes = scene_numbers(query for fold in folds for query in fold.queries)
        return figures_of(folds, "training images", scenes, ", each by a head that was fitted without its scene")
    scenes = scenes_of_queries(final.queries).numbers if images.test or images.val else scene_numbers(final.queries)
    if images.test:
        warn_of_shared_scenes(final.queries, images.train, "test images")
        return figures_of([final], "test images", scenes)
    remark = ". They also chose the epoch to keep" if job.recipe.has_epochs else ""
    return figures_of([final], "validation images", scenes, remark)


def _measure(job: Job, choice: Choice, images: Splits, skipped: int, folder: Path, log: Log) -> Figures:
    """Finish the run, measure its model, and write the metrics and the report."""
    history, folds = _finish(job, folder, log)
    runner = job.runner
    processes = runner.processes
    if runner.encoder.precision != "fp32":
        # Measure what a user of the saved model will get, and not training's lower precision.
        runner = Runner.of(job.model, processes, workers=job.recipe.data.workers)
    final = final_evaluation(runner, images, job.splits)

    def write() -> Figures:
        figures, summary = _figures(job, images, final, folds), f"This is {_summary(job)}"
        if figures:
            figures["skipped"] += skipped
        log({f"final {name}": value for name, value in figures.items()}, None)
        write_text(folder / _METRICS, json.dumps(figures, indent=2) + "\n")
        alone = Runner.of(job.model, Processes(processes.device))
        classes, views = (
            classes_of(job.splits.train),
            [v for _, v in views_to_fit(job.splits.train, job.recipe.data.views)],
        )
        run = Run(folder.name, summary, as_toml(job.recipe), history, classes, alone, choice, views)
        write_text(folder / _REPORT, as_page(run, figures, [final] if final else folds))
        return figures

    return processes.from_main(write)


@recording_warnings()
def train(
    recipe: StrPath,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: StrPath,
    resume: bool = False,
    device: str | None = None,
    data: DataSource = None,
    transform: Transform | None = None,
    start_from: StrPath | None = None,
) -> Figures:
    """Train a model from a recipe, and measure it. This is `kspd train`.

    Args:
        recipe: A name that `kspd recipes` lists, or a TOML file.
        overrides: Recipe keys with new values, such as `{"train.epochs": 5}`.
        out: A new folder for the run. It gets the model, the checkpoints and `report.html`.
        resume: Continue from the last checkpoint in `out`, if there is one.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is a GPU if there is one.
        data: DATA, in place of the recipe's `data.root`.
        transform: An extra augmentation, from a PIL image to a PIL image. It gets each random crop
            during fine-tuning, so it needs `data.augment="crop"`.
        start_from: A run, a saved model or an index to go on from. Its architecture, input and weights take the
            place of the recipe's, and its neck and classifier are fitted again to DATA's classes.

    Returns:
        The dictionary that `evaluate` returns, on the test split. Without one, they are measured on
        scenes that were held out of training.

    Raises:
        KSPDError: If the recipe or the data has a mistake, or `out` is not empty and `resume` is False.

    Example:
        >>> metrics = kr.train("cpu", {"train.epochs": 0}, data="photos", out="runs/frozen")
        >>> sorted(metrics)[:3]
        ['map@r', 'queries', 'recall@1']
    """
    settings = load_recipe(recipe, overrides)  # A mistake is refused before a dataset is written out.
    folder = absolute(out)
    if data is not None:
        overrides = with_data(overrides, as_data(data))
        settings = load_recipe(recipe, overrides)
    if start_from is not None or settings.train.start_from:
        settings = going_on(settings, start_from or str(settings.train.start_from), overrides or {})
    if settings.data.root:
        section = settings.data.model_copy(update={"root": str(absolute(settings.data.root))})
        settings = settings.model_copy(update={"data": section})
    processes = Processes.launched(device, needs_gpu=settings.train.epochs > 0)

    def require_usable() -> None:
        run_folder.require_usable(folder, settings, resume)

    processes.from_main(require_usable)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        listed = read_splits(settings)
        # This refuses a mistake before the slow check of the images.
        Job(settings, _splits_for(settings, listed, range(len(listed.train))), processes, transform=transform)
        readable = without_unreadable(listed, settings, processes)
        found = scenes_of_training(readable, processes).numbers.tolist()
        processes.from_main(warn_of_shared_scenes, readable.val, readable.train, "validation images")
        with claimed(folder, processes):
            # Another run may have used the folder between the first check and the claim.
            processes.from_main(require_usable)
            images, scenes = processes.from_main(
                run_folder.begin, folder, settings, listed, readable, found, transform is not None
            )
            job, choice = _chosen(settings, _splits_for(settings, images, scenes), processes, transform, folder)
            skipped = len(listed.train) + len(listed.test) - len(images.train) - len(images.test)
            with tracking(job.recipe, folder if processes.is_main else None) as log:
                return _measure(job, choice, images, skipped, folder, log)
