"""Reads DATA that is a folder, whose sub-folders are the labels.

Folders named `train/`, `val/`, `test/`, `query/` and `gallery/` are splits, which contain the
labels' folders in turn.
"""

import re
from pathlib import Path
from typing import Literal

from .._console import some
from .doubts import FOLDER
from .sample import ROLES_IN_SEARCH, SPLITS, Dataset, Role, Sample, as_label, classes_of
from .walking import listing, walk

Depth = int | Literal["all"] | None

_PERSON_AND_CAMERA = re.compile(r"-?\d+_c\d")  # How Market-1501's file names begin.


def _split_folders_among(folders: list[Path]) -> list[Path]:
    """Return the folders that are splits."""
    split_names = set(SPLITS)
    roles = {ROLES_IN_SEARCH.get(folder.name.lower()) for folder in folders}
    if "query" in roles and "gallery" in roles:
        split_names.update(ROLES_IN_SEARCH)
    splits = [folder for folder in folders if folder.name.lower() in split_names]
    # Beside `car/` and `bus/`, a `train/` that has no sub-folders is a class.
    if splits == folders or any(listing(folder).folders for folder in splits):
        return splits
    return []


def _split_and_role(split_folder: Path) -> tuple[str, Role | None]:
    name = split_folder.name.lower()
    if name in ROLES_IN_SEARCH:
        return "test", ROLES_IN_SEARCH[name]
    return SPLITS[name], None


def _label_from(folder_names: tuple[str, ...], depth: Depth) -> str | None:
    if depth != "all":
        folder_names = folder_names[: depth or 1]
    return as_label("/".join(name.strip() for name in folder_names))


def _looks_like_reidentification(root: Path, samples: list[Sample]) -> bool:
    if any(sample.role and _PERSON_AND_CAMERA.match(sample.path.name) for sample in samples):
        return True
    return (root / "list_query.txt").exists()


def _kind(classes: list[str], depth: Depth) -> str:
    if not classes:
        return "a folder"
    if depth:
        return f"{FOLDER} at the depth {depth}"
    return FOLDER


def read_folder(root: Path, depth: Depth = None) -> Dataset:
    """List the images under `root`, with their labels and splits.

    Args:
        depth: How many of the folders on an image's path make its label, or "all". With None the
            label is the first folder, and the dataset's notes say if that looks wrong.
    """
    loose_images, folders = listing(root)
    split_folders = _split_folders_among(folders)
    samples = []
    folders_by_label: dict[str | None, set[str]] = {}
    for top in split_folders or [root]:
        split, role = _split_and_role(top) if split_folders else (None, None)
        top_length = len(top.parts)
        for path in walk(top):
            folder_names = path.parts[top_length:-1]
            label = _label_from(folder_names, depth)
            samples.append(Sample(path, label, split, role=role))
            folders_by_label.setdefault(label, set()).add("/".join(folder_names))

    notes = []
    if split_folders:
        other_folders = [folder for folder in folders if folder not in split_folders]
        outside = loose_images + [folder for folder in other_folders if any(walk(folder))]
        if outside:
            names = some([path.name for path in outside])
            notes.append(f"Skipped {names}: {root} has splits, and these are outside all of them.")
    merged = [sorted(names) for names in folders_by_label.values() if len(names) > 1]
    if merged and not depth:
        notes.append(
            f"The images of {some(merged[0], 3)} count as one class. If those deeper folders "
            "are the classes, give --depth all, or data.depth=all in a recipe."
        )
    if _looks_like_reidentification(root, samples):
        notes.append(
            f"{root} looks like a re-identification set, but a plain folder is not measured by "
            "the official protocol. For that protocol, give Market-1501's own layout, or a table "
            "with the columns path, label, split and camera."
        )
    classes = classes_of(samples)
    return Dataset(root, samples, classes, kind=_kind(classes, depth), notes=notes)
