"""Signs that DATA was misread, or that a figure measured on it would mislead."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._console import some, warn
from .._errors import KSPDError
from .._files import box_of, digest_of, file_of
from .sample import Dataset, Sample, classes_of, part_in

FOLDER = "a folder of classes"
_KIND = "images?|imgs?|photos|pics|pictures|jpe?g|png|jpegimages|data|dataset|raw|annotations|labels|masks|thumbnails"
_NO_CLASS = re.compile(rf"{_KIND}|(.*[_ -])?({_KIND}|shard|batch|fold)[_ -]?(part)?[_ -]?\d+|part[_ -]?\d+", re.I)


def _other_kinds(dataset: Dataset) -> list[str]:
    """The labels, if most are plainly folders of another kind. `freight_train` is a class until a `test` joins it."""
    if dataset.kind != FOLDER:
        return []
    parts = {name: part for name in dataset.classes if (part := part_in(name))}
    splits = parts if len(set(parts.values())) > 1 else {}
    names = [name for name in dataset.classes if name in splits or _NO_CLASS.fullmatch(name)]
    return names if 2 * len(names) > len(dataset.classes) else []


def has_real_classes(dataset: Dataset) -> bool:
    return len(dataset.classes) > 1 and not _other_kinds(dataset)


def why_no_classes(dataset: Dataset) -> str | None:
    """Why a folder's labels cannot be trained on or measured, with the likely cause."""
    if dataset.kind != FOLDER or not dataset.classes or has_real_classes(dataset):
        return None
    problem = f"{dataset.root} was read as having the classes {some(dataset.classes, 4)}"
    if dataset.classes == ["Images"]:
        return f"{problem}. For MIT Indoor, put TrainImages.txt and TestImages.txt, a download of their own, beside it."
    paths = [sample.path.relative_to(dataset.root) for sample in dataset.samples if sample.label]
    if below := sorted({path.parent.name for path in paths} - set(dataset.classes)):
        return (
            f"{problem}, but the folders {some(below, 3)} lie deeper. "
            "Give the folder that holds the classes, name the splits train, val and test, or use --depth."
        )
    remedy = "Put each of two classes or more in a sub-folder, or give the table that has the labels."
    return f"{problem}. {remedy}" + (
        " If these are your classes, say so with --depth 1." if dataset.classes[1:] else ""
    )


def require_real_classes(dataset: Dataset) -> None:
    """One class may still be measured against others, so that is left to whoever ranks."""
    if _other_kinds(dataset):
        raise KSPDError(why_no_classes(dataset))


def require_several_classes(dataset: Dataset, samples: Sequence[Sample]) -> None:
    """`samples` are those that would be searched."""
    if len(classes := classes_of(samples)) == 1:
        cause = why_no_classes(dataset) or f"Give {dataset.root} images of other classes too."
        raise KSPDError(f"Every match would be right, since the only class is {classes[0]!r}. {cause}")


def _size(path: Path) -> int | None:
    try:
        return file_of(path).stat().st_size
    except OSError:
        return None


def copies_among(measured: Sequence[Sample], others: Sequence[Sample]) -> dict[Path, Path]:
    """For each measured image whose bytes another file of `others` has, that file. Only files of one size are read."""
    if not (measured and others):
        return {}
    sizes = {sample.path: (_size(sample.path), box_of(sample.path)) for sample in (*measured, *others)}
    of_measured = {sizes[sample.path] for sample in measured}
    candidates = [sample.path for sample in others if sizes[sample.path] in of_measured]
    digest, by_digest = functools.cache(digest_of), defaultdict(list)
    for path in candidates:
        by_digest[digest(path)].append(path)
    by_digest.pop(None, None)  # These could not be read.

    copies, of_candidates = {}, {sizes[path] for path in candidates}
    for path in (sample.path for sample in measured if sizes[sample.path] in of_candidates):
        if original := next((other for other in by_digest.get(digest(path), ()) if other != path), None):
            copies[path] = original
    return copies


def copies_note(copies: dict[Path, Path]) -> str:
    copy, original = next(iter(copies.items()))
    return (
        f"{len(copies):,} measured images are identical to training or gallery images, as {copy} is to {original}. "
        "That makes the figures too high. Leave them out with --drop-copies."
    )


def without_copies(measured: Sequence[Sample], others: Sequence[Sample], drop: bool) -> list[Sample]:
    """Unless `drop` is set, it only warns."""
    if not (copies := copies_among(measured, others)):
        return list(measured)
    if not drop:
        warn(copies_note(copies))
        return list(measured)
    if len(copies) == len(measured):
        raise KSPDError("Every image to measure is a copy of a training or gallery image. Give other photographs.")
    warn(f"Left out {len(copies):,} images that are identical to training or gallery images.")
    return [sample for sample in measured if sample.path not in copies]


def fit_to_measure(dataset: Dataset) -> Dataset:
    """Refuse classes that are none, and look for training images among the others."""
    require_real_classes(dataset)
    measured = [*dataset.split("val"), *dataset.split("test")]
    kept = {sample.path for sample in without_copies(measured, dataset.split("train"), dataset.drop_copies)}
    return replace(dataset, samples=[s for s in dataset.samples if s.split in (None, "train") or s.path in kept])
