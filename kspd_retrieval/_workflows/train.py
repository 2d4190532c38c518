"""Training into a run's folder."""

import hashlib
import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._console import say
from .._data import Sample, Splits, classes_of, gallery_of, hold_out
from .._distributed import Processes
from .._embedding import Feed
from .._errors import KSPDError, require_format
from .._files import PARTIAL, StrPath, absolute, delete, require_unused, write_text
from .._models import save_model
from .._reports import run_page
from .._search import Evaluation, count_positives, measure
from .._training import Job, Recipe, as_toml, load_recipe, read_splits, require_same, without_unreadable
from .evaluate import RECIPE
from .run_report import describe_run

FORMAT_VERSION = 1
_IDENTITY, _METRICS = "run.json", "metrics.json"


def data_fingerprint(splits: Splits) -> str:
    """Of the images' names and labels, in their splits and their order, wherever they lie."""
    parts = [[(sample.path.name, sample.label) for sample in part] for part in (splits.train, splits.val, splits.test)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def queries_and_gallery(whole: Splits, held_out: Splits) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """The test split as `evaluate` reads it, or with none the validation split."""
    queries, train = (whole.test, whole.train) if whole.test else (held_out.val, held_out.train)
    return queries, gallery_of(queries, train)


def final_evaluation(feed: Feed, whole: Splits, held_out: Splits) -> Evaluation | None:
    queries, gallery = queries_and_gallery(whole, held_out)
    return measure(feed, queries, gallery) if count_positives(queries, gallery).any() else None


def _check_folder(folder: Path, recipe: Recipe, resume: bool) -> None:
    if not (folder / RECIPE).is_file():
        if resume:  # A kill may have come before the first file was whole.
            for partial in folder.glob(f".*{PARTIAL}"):
                delete(partial)
        return require_unused(folder)
    if not resume:
        require_unused(folder, ", or add --resume to go on with that run")
    try:
        earlier = Recipe.model_validate(tomllib.loads((folder / RECIPE).read_text(encoding="utf-8")))
    except ValueError as error:
        raise KSPDError(
            f"{folder / RECIPE} is damaged, or a later release wrote it. Restore it, or upgrade."
        ) from error
    remedy = "Put them back, or train into another --out."
    return require_same(earlier, recipe, f"The run in {folder}", remedy)


def _begin(folder: Path, recipe: Recipe, splits: Splits) -> None:
    identity = {"format_version": FORMAT_VERSION, "data": data_fingerprint(splits)}
    if (folder / _IDENTITY).is_file():
        earlier = json.loads((folder / _IDENTITY).read_bytes())
        require_format(f"The run in {folder}", earlier.get("format_version"), FORMAT_VERSION)
        if earlier["data"] != identity["data"]:
            raise KSPDError(
                f"The images or labels in {recipe.data.root} are not those that the run in {folder} began with. "
                "Put them back, or train into another --out."
            )
    write_text(folder / RECIPE, as_toml(recipe))
    write_text(folder / _IDENTITY, json.dumps(identity))
    for partial in [*folder.glob(f".*{PARTIAL}"), *folder.glob("checkpoints/.*")]:
        delete(partial)


def train(
    recipe: StrPath,
    overrides: Mapping[str, Any] | None = None,
    *,
    out: StrPath,
    resume: bool = False,
    device: str | None = None,
) -> dict[str, float]:
    """Train a model into the folder `out`, and return its metrics on the test split, as `evaluate` does.

    Args:
        recipe: A TOML file, or a name from `kspd recipes`.
        overrides: Recipe keys with their values, such as `{"data.root": "photos"}`.
        resume: Go on from the last checkpoint in `out`, if there is one.
    """
    settings, folder = load_recipe(recipe, overrides), absolute(out)
    if settings.data.root:
        data = settings.data.model_copy(update={"root": str(absolute(settings.data.root))})
        settings = settings.model_copy(update={"data": data})
    processes = Processes.launched(device)
    processes.from_main(lambda: _check_folder(folder, settings, resume))

    def job_on(whole: Splits) -> Job:
        held_out = hold_out(whole, settings.data.protocol, settings.data.val_fraction, settings.train.seed)
        return Job(settings, held_out, processes)

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        job = job_on(listed := read_splits(settings))
        if (whole := without_unreadable(listed, settings, processes)) != listed:
            job = job_on(whole)
        processes.from_main(lambda: _begin(folder, settings, whole))
        splits = job.splits
        summary = (
            f"{settings.model.backbone} under {settings.model.pool}, on {len(splits.train):,} images of "
            f"{len(classes_of(splits.train)):,} classes, with {len(splits.val):,} for validation and "
            f"{len(splits.test):,} for the test."
        )
        say(f"Training {summary} Processes: {processes.count}, on {processes.device.type} in {job.feed.precision}.")
        history = job.run(folder)

    model = job.model
    processes.from_main(lambda: None if (folder / "model").exists() else save_model(model, folder / "model"))
    evaluation = final_evaluation(Feed(model, processes), whole, splits)
    metrics = evaluation.metrics if evaluation else {}
    if evaluation:
        metrics["skipped"] += len(listed.train) + len(listed.test) - len(whole.train) - len(whole.test)
        summary += f" The figures are of the {'test' if whole.test else 'validation'} images."

    def write_results() -> None:
        write_text(folder / _METRICS, json.dumps(metrics, indent=2) + "\n")
        feed = Feed(model, Processes(processes.device))
        report = describe_run(summary, as_toml(settings), history, evaluation, feed)
        write_text(folder / "report.html", run_page(f"Training report: {folder.name}", report))

    processes.from_main(write_results)
    return metrics
