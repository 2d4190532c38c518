"""A run's folder: what it records at the start, and what makes a later command the same run."""

import hashlib
import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .._console import warn
from .._data import Sample, Splits
from .._errors import KSPDError, require_format
from .._files import delete, require_unused, write_text
from .._models import load_model
from .._training import Recipe, as_begun, as_toml, require_same
from .._training.checkpoints import LAST, load_checkpoint
from .folders import require_unclaimed

FORMAT_VERSION = 1
RECIPE, MODEL = "recipe.toml", "model"
_IDENTITY, _DAMAGED_MODEL = "run.json", "model-damaged"
_ELSEWHERE = "Put them back, or train into another --out."


def _named(splits: Splits) -> list[list[tuple[str, str | None]]]:
    return [[(sample.path.name, sample.label) for sample in part] for part in splits.parts]


def data_fingerprint(splits: Splits) -> str:
    """Of the images' names and labels, in their splits and their order, wherever they lie."""
    return hashlib.sha256(json.dumps(_named(splits)).encode()).hexdigest()[:32]


def _key(part: int, sample: Sample) -> tuple[int, str, str, str | None]:
    return part, sample.path.parent.name, sample.path.name, sample.label


def _keeping(splits: Splits, keeps: Callable[[int, Sample], bool]) -> Splits:
    return Splits(*([sample for sample in samples if keeps(part, sample)] for part, samples in enumerate(splits.parts)))


def usable_recipe(folder: Path, recipe: Recipe, overrides: Mapping[str, Any], resume: bool) -> Recipe:
    """The recipe to run. Refuses a folder that holds anything but this run, and without `resume` that too."""
    if not (folder / RECIPE).is_file():
        require_unclaimed(folder)
        return recipe
    if not resume:
        require_unused(folder, ", or add --resume to go on with that run")
    try:
        earlier = Recipe.model_validate(tomllib.loads((folder / RECIPE).read_text(encoding="utf-8")))
    except ValueError as error:
        raise KSPDError(
            f"{folder / RECIPE} is damaged, or a later release wrote it. Restore it, or upgrade."
        ) from error
    recipe = as_begun(earlier, recipe, overrides)
    require_same(earlier, recipe, f"The run in {folder}", _ELSEWHERE)
    return recipe


def _identity(folder: Path) -> dict[str, Any] | None:
    if not (file := folder / _IDENTITY).is_file():
        return None
    try:
        stored = json.loads(file.read_bytes())
        require_format(f"The run in {folder}", stored["format_version"], FORMAT_VERSION)
        left_out = {tuple(image) for image in stored.get("left_out", [])}
        return {"data": stored["data"], "left_out": left_out, "transform": stored.get("transform", False)}
    except (ValueError, LookupError, TypeError) as error:
        raise KSPDError(
            f"{file} is damaged. Restore it, or delete it to go on without a check that the images are the same."
        ) from error


def begin(folder: Path, recipe: Recipe, listed: Splits, readable: Splits, has_transform: bool) -> Splits:
    """Record the run, and return its images: those that were readable when it first began.

    So an image that has since gone bad, or been mended, moves no other one to another batch or split.
    """
    images = readable
    if (earlier := _identity(folder)) and earlier["transform"] != has_transform:
        began = "a transform. Give kr.train the same one" if earlier["transform"] else "no transform. Leave it out"
        raise KSPDError(f"The run in {folder} began with {began}, or train into another folder.")
    if earlier and earlier["data"] != data_fingerprint(images):
        images = _keeping(listed, lambda part, sample: _key(part, sample) not in earlier["left_out"])
        if earlier["data"] != data_fingerprint(images):
            raise KSPDError(
                f"The images or labels in {recipe.data.root} are not those that the run in {folder} began with. "
                + _ELSEWHERE
            )
    used = {sample.path for samples in images.parts for sample in samples}
    left_out = [_key(part, s) for part, samples in enumerate(listed.parts) for s in samples if s.path not in used]
    identity = {"format_version": FORMAT_VERSION, "data": data_fingerprint(images), "left_out": left_out}
    identity |= {"transform": True} if has_transform else {}
    write_text(folder / RECIPE, as_toml(recipe))
    write_text(folder / _IDENTITY, json.dumps(identity))
    return images


def finished_model(folder: Path) -> dict[str, Any] | None:
    """The weights of the run's model, if it has a sound one. A damaged one is moved aside."""
    if not (folder / MODEL).exists():
        return None
    try:
        return load_model(folder / MODEL).state_dict()
    except KSPDError as error:
        if not (folder / "checkpoints" / LAST).exists():
            raise KSPDError(f"{error} Or delete {folder / MODEL} to train it again.") from error
        delete(folder / _DAMAGED_MODEL)
        (folder / MODEL).rename(folder / _DAMAGED_MODEL)
        warn(f"{folder / MODEL} could not be read. It is now {_DAMAGED_MODEL}, and the run writes its model again.")
        return None


def finished_history(folder: Path) -> list[dict[str, float]]:
    """A finished run needs its checkpoint only for the report's curves."""
    try:
        return load_checkpoint(folder / "checkpoints" / LAST).progress.history
    except (KSPDError, FileNotFoundError):
        return []
