"""Training into a run's folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._console import say
from .._data import DataSource, Sample, Splits, Transform, as_data, classes_of, hold_out, queries_and_gallery_of
from .._distributed import Processes
from .._embedding import Runner
from .._files import StrPath, absolute, write_text
from .._models import save_model
from .._reports import run_page
from .._search import Evaluation, can_rank, measure
from .._training import Job, Recipe, as_toml, load_recipe, read_splits, with_data, without_unreadable
from . import run_folder
from .folders import claimed
from .run_report import describe_run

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


def _job_on(images: Splits, recipe: Recipe, processes: Processes, transform: Transform | None) -> Job:
    splits = hold_out(images, recipe.data.protocol, recipe.data.val_fraction, recipe.train.seed)
    return Job(recipe, splits, processes, transform=transform)


def _summary(job: Job) -> str:
    model = job.recipe.model
    splits = job.splits
    counts = {"training": len(splits.train), "validation": len(splits.val), "the test": len(splits.test)}
    images = ", ".join(f"{count:,} for {purpose}" for purpose, count in counts.items() if count)
    classes = len(classes_of(splits.train))
    return f"a model of {classes:,} classes, from {model.backbone} with {model.pool} pooling. Images: {images}."


def _hardware(job: Job) -> str:
    processes = job.runner.processes
    device = processes.device.type
    line = f"Device: {device}, in {job.runner.encoder.precision}. Processes: {processes.count}."
    if device == "cpu":
        line += f" Threads in each: {torch.get_num_threads()}."
    return line


def _finish(job: Job, folder: Path) -> list[dict[str, float]]:
    """Train and store the model, unless that is done. Returns the run's history."""
    processes = job.runner.processes
    weights = processes.from_main(lambda: run_folder.finished_model(folder))
    if weights is not None:
        say(f"The run in {folder} has finished. Measuring its model again.")
        job.model.load_state_dict(weights)
        return processes.from_main(lambda: run_folder.finished_history(folder))
    say(f"Training {_summary(job)}")
    say(_hardware(job))
    history = job.run(folder)
    processes.from_main(lambda: save_model(job.model, folder / run_folder.MODEL))
    return history


def _measure(job: Job, history: list[dict[str, float]], images: Splits, skipped: int, folder: Path) -> dict[str, float]:
    """Measure the model, and write the metrics and the report."""
    runner = job.runner
    processes = runner.processes
    summary = f"This is {_summary(job)}"
    if runner.encoder.precision != "fp32":
        # Measure what a user of the saved model will get, and not training's lower precision.
        runner = Runner.of(job.model, processes, workers=job.recipe.data.workers)
    evaluation = final_evaluation(runner, images, job.splits)
    metrics = evaluation.metrics if evaluation else {}
    if evaluation:
        metrics["skipped"] += skipped
        summary += f" The figures are of the {'test' if images.test else 'validation'} images."

    def write() -> None:
        write_text(folder / _METRICS, json.dumps(metrics, indent=2) + "\n")
        alone = Runner.of(job.model, Processes(processes.device))
        report = describe_run(summary, as_toml(job.recipe), history, evaluation, alone)
        write_text(folder / _REPORT, run_page(f"Training report: {folder.name}", report))

    processes.from_main(write)
    return metrics


def train(
    recipe: StrPath,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: StrPath,
    resume: bool = False,
    device: str | None = None,
    data: DataSource = None,
    transform: Transform | None = None,
) -> dict[str, float]:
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

    Returns:
        The metrics that `evaluate` returns, on the test split. Without a test split, they are measured
        on the validation images.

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
    if settings.data.root:
        section = settings.data.model_copy(update={"root": str(absolute(settings.data.root))})
        settings = settings.model_copy(update={"data": section})
    processes = Processes.launched(device)

    def require_usable() -> None:
        run_folder.require_usable(folder, settings, resume)

    processes.from_main(require_usable)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        listed = read_splits(settings)
        # This refuses a mistake before the slow check of the images.
        job = _job_on(listed, settings, processes, transform)
        readable = without_unreadable(listed, settings, processes)
        if readable != listed:
            job = _job_on(readable, settings, processes, transform)
        with claimed(folder, processes):
            # Another run may have used the folder between the first check and the claim.
            processes.from_main(require_usable)
            images = processes.from_main(
                lambda: run_folder.begin(folder, settings, listed, readable, has_transform=transform is not None)
            )
            if images != readable:
                job = _job_on(images, settings, processes, transform)
            history = _finish(job, folder)
            skipped = len(listed.train) + len(listed.test) - len(images.train) - len(images.test)
            return _measure(job, history, images, skipped, folder)
