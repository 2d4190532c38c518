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
from .._errors import KSPDError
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
    """The test split as `evaluate` reads it, or with none the validation split."""
    queries, train = (whole.test, whole.train) if whole.test else (held_out.val, held_out.train)
    return queries_and_gallery_of(queries, train)


def final_evaluation(runner: Runner, whole: Splits, held_out: Splits) -> Evaluation | None:
    queries, gallery = queries_and_gallery(whole, held_out)
    return measure(runner, queries, gallery) if can_rank(queries, gallery) else None


def _job_on(images: Splits, recipe: Recipe, processes: Processes, transform: Transform | None) -> Job:
    splits = hold_out(images, recipe.data.protocol, recipe.data.val_fraction, recipe.train.seed)
    return Job(recipe, splits, processes, transform=transform)


def _summary(job: Job) -> str:
    model, splits = job.recipe.model, job.splits
    return (
        f"{model.backbone} under {model.pool}, on {len(splits.train):,} images of "
        f"{len(classes_of(splits.train)):,} classes, with {len(splits.val):,} for validation and "
        f"{len(splits.test):,} for the test."
    )


def _finish(job: Job, folder: Path) -> list[dict[str, float]]:
    """Train and store the model, unless that is done. Returns the run's history."""
    processes = job.runner.processes
    if (weights := processes.from_main(lambda: run_folder.finished_model(folder))) is not None:
        say(f"The run in {folder} has finished. Measuring its model again.")
        job.model.load_state_dict(weights)
        return processes.from_main(lambda: run_folder.finished_history(folder))
    place = f"Processes: {processes.count}, on {processes.device.type} in {job.runner.encoder.precision}"
    threads = f" Threads in each: {torch.get_num_threads()}." if processes.device.type == "cpu" else ""
    say(f"Training {_summary(job)} {place}.{threads}")
    history = job.run(folder)
    processes.from_main(lambda: save_model(job.model, folder / run_folder.MODEL))
    return history


def _measure(job: Job, history: list[dict[str, float]], images: Splits, skipped: int, folder: Path) -> dict[str, float]:
    """Write the metrics and the report. The model runs as it will for whoever loads it, not in training's precision."""
    runner, processes, summary = job.runner, job.runner.processes, _summary(job)
    if runner.encoder.precision != "fp32":  # Otherwise the job's own runner serves, with whatever it has cached.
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
    """Train a model into the folder `out`, and return its metrics on the test split, as `evaluate` does.

    Args:
        recipe: A TOML file, or a name from `kspd recipes`.
        overrides: Recipe keys with their values, such as `{"data.root": "photos"}`.
        resume: Go on from the last checkpoint in `out`, if there is one.
        data: In place of `data.root`: a folder, a table, a `Data`, a dataset that gives (image, label), or a
            dictionary of such datasets by split.
        transform: Takes each random crop of stage two as a PIL image, and returns one.
    """
    settings, folder = load_recipe(recipe, overrides), absolute(out)
    if data is not None:
        settings = load_recipe(recipe, overrides := with_data(overrides, as_data(data)))
    if settings.data.root:
        data = settings.data.model_copy(update={"root": str(absolute(settings.data.root))})
        settings = settings.model_copy(update={"data": data})
    processes = Processes.launched(device)

    def usable_recipe() -> Recipe:
        return run_folder.usable_recipe(folder, settings, overrides or {}, resume)

    settings = processes.from_main(usable_recipe)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        listed = read_splits(settings)
        # This refuses a mistake before the slow check of the images.
        job = _job_on(listed, settings, processes, transform)
        readable = without_unreadable(listed, settings, processes)
        if readable != listed:
            job = _job_on(readable, settings, processes, transform)
        with claimed(folder, processes):
            if processes.from_main(usable_recipe) != settings:  # Another run has come and gone since the first look.
                raise KSPDError(f"Another command has just trained into {folder}. Give this one again.")
            images = processes.from_main(
                lambda: run_folder.begin(folder, settings, listed, readable, has_transform=transform is not None)
            )
            if images != readable:
                job = _job_on(images, settings, processes, transform)
            history = _finish(job, folder)
            skipped = len(listed.train) + len(listed.test) - len(images.train) - len(images.test)
            return _measure(job, history, images, skipped, folder)
