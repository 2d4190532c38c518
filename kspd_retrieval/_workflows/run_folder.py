"""What a run's folder records at the start, and how a resumed run is checked against that.

`recipe.toml` contains the whole recipe. `run.json` contains a fingerprint of the images, a list of
those that were left out as unreadable, each training image's scene, and whether the run has a transform of the user's.
`choice.json` contains the layers, the focus and the shares that were chosen.
"""

import hashlib
import json
import shlex
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .._console import warn
from .._data import Sample, Splits
from .._embedding import Choice
from .._errors import KSPDError, require_format
from .._files import delete, require_unused, write_text
from .._models import load_model
from .._training import Recipe, as_toml, require_same
from .._training.checkpoints import LAST, load_checkpoint
from .folders import require_unclaimed

FORMAT_VERSION = 2
RECIPE = "recipe.toml"
MODEL = "model"
_IDENTITY = "run.json"
_CHOICE = "choice.json"
_DAMAGED_MODEL = "model-damaged"

_ImageKey = tuple[int, str, str, str | None]
"""An image's split number, folder name, file name and label. Moving the data changes none."""


@dataclass(frozen=True)
class _Identity:
    """The content of `run.json`."""

    fingerprint: str
    left_out: set[_ImageKey]
    has_transform: bool
    scenes: list[int] | None


def data_fingerprint(splits: Splits) -> str:
    """A hash of each split's file names and labels, in order. It ignores where the data is."""
    names = []
    for samples in splits.parts:
        names.append([(sample.path.name, sample.label) for sample in samples])
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:32]


def _key(split_number: int, sample: Sample) -> _ImageKey:
    return split_number, sample.path.parent.name, sample.path.name, sample.label


def _without(splits: Splits, left_out: set[_ImageKey]) -> Splits:
    parts = []
    for number, samples in enumerate(splits.parts):
        parts.append([sample for sample in samples if _key(number, sample) not in left_out])
    return Splits(*parts)


def _left_out(listed: Splits, used: Splits) -> list[_ImageKey]:
    used_paths = {sample.path for samples in used.parts for sample in samples}
    keys = []
    for number, samples in enumerate(listed.parts):
        keys += [_key(number, sample) for sample in samples if sample.path not in used_paths]
    return keys


def require_usable(folder: Path, recipe: Recipe, resume: bool) -> None:
    """Check that a run of `recipe` may use `folder`.

    The folder must be unused. With `resume`, it may also contain a run with the same settings.
    """
    if not (folder / RECIPE).is_file():
        require_unclaimed(folder)
        return
    if not resume:
        require_unused(folder, ", or add --resume to continue that run")
    try:
        text = (folder / RECIPE).read_text(encoding="utf-8")
        earlier = Recipe.model_validate(tomllib.loads(text))
    except ValueError as error:
        raise KSPDError(
            f"{folder / RECIPE} is damaged, or a later release wrote it. Restore it, or upgrade."
        ) from error
    command = shlex.join(["kspd", "train", str(folder / RECIPE), "--out", str(folder), "--resume"])
    remedy = f"Continue with its own settings, as in `{command}`, or train into another --out."
    require_same(earlier, recipe, f"The run in {folder}", remedy)


def _read_identity(folder: Path) -> _Identity | None:
    file = folder / _IDENTITY
    if not file.is_file():
        return None
    try:
        stored = json.loads(file.read_bytes())
        require_format(f"The run in {folder}", stored["format_version"], FORMAT_VERSION)
        left_out = {tuple(image) for image in stored.get("left_out", [])}
        return _Identity(stored["data"], left_out, stored.get("transform", False), stored.get("scenes"))
    except (ValueError, LookupError, TypeError) as error:
        raise KSPDError(
            f"{file} is damaged. Restore it, or delete it to continue without checking that the images are the same."
        ) from error


def begin(
    folder: Path,
    recipe: Recipe,
    listed: Splits,
    readable: Splits,
    scenes: list[int] | None,
    has_transform: bool,
) -> tuple[Splits, list[int] | None]:
    """Record the run in its folder, and return the images to use and their scenes.

    These are the images that were readable when the run first began. So an image that has since
    been damaged or repaired does not move any other image to another batch or split. A run
    of format version 1 held out single images, and has no scenes.

    Args:
        listed: All the images of the data.
        readable: Those of them that can be read now.
        scenes: The scene of each of their training images.

    Raises:
        KSPDError: If the folder's run began with other images, or differs in `has_transform`.
    """
    images = readable
    earlier = _read_identity(folder)
    if earlier and earlier.has_transform != has_transform:
        if earlier.has_transform:
            raise KSPDError(
                f"The run in {folder} began with a transform. Give kr.train the same one, or train into another folder."
            )
        raise KSPDError(f"The run in {folder} began with no transform. Leave it out, or train into another folder.")
    if earlier and earlier.fingerprint != data_fingerprint(images):
        images = _without(listed, earlier.left_out)
        if earlier.fingerprint != data_fingerprint(images):
            raise KSPDError(
                f"The images or labels in {recipe.data.root} are not those that the run in "
                f"{folder} began with. Put them back, or train into another --out."
            )
    scenes = earlier.scenes if earlier else scenes
    identity = {
        "format_version": 1 if scenes is None else FORMAT_VERSION,
        "data": data_fingerprint(images),
        "left_out": _left_out(listed, images),
        "scenes": scenes,
    }
    if has_transform:
        identity["transform"] = True
    write_text(folder / RECIPE, as_toml(recipe))
    write_text(folder / _IDENTITY, json.dumps(identity))
    return images, scenes


def store_choice(folder: Path, choice: Choice) -> None:
    write_text(folder / _CHOICE, json.dumps({"format_version": FORMAT_VERSION, **asdict(choice)}))


def stored_choice(folder: Path) -> Choice | None:
    file = folder / _CHOICE
    if not file.is_file():
        return None
    try:
        stored = json.loads(file.read_bytes())
        require_format(f"The run in {folder}", stored.pop("format_version"), FORMAT_VERSION)
        return Choice(**stored)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KSPDError(f"{file} is damaged. Restore it, or delete it to choose again.") from error


def finished_model(folder: Path) -> dict[str, Any] | None:
    """The weights of the run's finished model, or None if it has none.

    A damaged model is moved aside if there is a checkpoint from which to write it again.
    """
    if not (folder / MODEL).exists():
        return None
    try:
        return load_model(folder / MODEL).state_dict()
    except KSPDError as error:
        if not (folder / "checkpoints" / LAST).exists():
            raise KSPDError(f"{error} Or delete {folder / MODEL} to train it again.") from error
        delete(folder / _DAMAGED_MODEL)
        (folder / MODEL).rename(folder / _DAMAGED_MODEL)
        warn(
            f"{folder / MODEL} could not be read. It was renamed to {_DAMAGED_MODEL}, "
            "and the run writes its model again."
        )
        return None


def finished_history(folder: Path) -> list[dict[str, float]]:
    """A finished run's history, for the report's curves. It is empty if the checkpoint is lost."""
    try:
        return load_checkpoint(folder / "checkpoints" / LAST).progress.history
    except (KSPDError, FileNotFoundError):
        return []
