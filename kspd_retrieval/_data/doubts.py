"""Detects signs that DATA was misread, or that a metric measured on it would mislead.

There are two kinds of sign: sub-folders that were taken for classes and are not, and images for
evaluation that are exact copies of training or gallery images.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .._console import some, warn
from .._errors import KSPDError
from .._files import box_of, digest_of, file_of
from .sample import Dataset, Sample, classes_of, part_in

FOLDER = "a folder of classes"
"""The `Dataset.kind` of a folder that was read with no `depth`. Only its classes are doubted."""

_CONTAINER = (
    "images?|imgs?|photos|pics|pictures|jpe?g|png|jpegimages|data|dataset|raw|annotations|labels|masks|thumbnails"
)
_NUMBERED_CONTAINER = rf"(.*[_ -])?({_CONTAINER}|shard|batch|fold)[_ -]?(part)?[_ -]?\d+"
# Folder names that are not classes, such as `images`, `images_001` and `part2`.
_NOT_A_CLASS = re.compile(rf"{_CONTAINER}|{_NUMBERED_CONTAINER}|part[_ -]?\d+", re.IGNORECASE)


def _are_false(classes: Sequence[str]) -> bool:
    """Return whether most of these labels are plainly the names of containers or splits."""
    parts = {name: part_in(name) for name in classes}
    # One name like a split proves nothing: `freight_train` is a class until a `test` joins it.
    has_several_splits = len(set(parts.values()) - {None}) > 1

    def is_false(name: str) -> bool:
        is_split = has_several_splits and parts[name] is not None
        return is_split or bool(_NOT_A_CLASS.fullmatch(name))

    return 2 * sum(map(is_false, classes)) > len(classes)


def _has_false_classes(dataset: Dataset) -> bool:
    return dataset.kind == FOLDER and _are_false(dataset.classes)


def are_real_classes(classes: Sequence[str]) -> bool:
    return len(classes) > 1 and not _are_false(classes)


def has_real_classes(dataset: Dataset) -> bool:
    return len(dataset.classes) > 1 and not _has_false_classes(dataset)


def why_no_classes(dataset: Dataset) -> str | None:
    """Return a message on why a folder's labels cannot be trained on or measured, if that is so."""
    if dataset.kind != FOLDER or not dataset.classes or has_real_classes(dataset):
        return None
    problem = f"{dataset.root} was read as having the classes {some(dataset.classes, 4)}"
    if dataset.classes == ["Images"]:
        return (
            f"{problem}. If this is MIT Indoor, download TrainImages.txt and TestImages.txt "
            "separately, and put them beside the Images folder."
        )
    paths = [sample.path.relative_to(dataset.root) for sample in dataset.samples if sample.label]
    if deeper := sorted({path.parent.name for path in paths} - set(dataset.classes)):
        return (
            f"{problem}, but the folders {some(deeper, 3)} lie deeper. "
            "Give the folder that contains the classes, name the splits train, val and test, "
            "or use --depth."
        )
    message = (
        f"{problem}. Put at least two classes in sub-folders of their own, or give the table that contains the labels."
    )
    if len(dataset.classes) > 1:
        message += " If these are your classes, say so with --depth 1."
    return message


def require_real_classes(dataset: Dataset) -> None:
    """Raise if the labels are plainly not classes.

    A single class passes, because its images may be queries for a gallery with other classes.
    """
    if _has_false_classes(dataset):
        raise KSPDError(why_no_classes(dataset))


def without_false_classes(dataset: Dataset) -> Dataset:
    """Take away labels that are plainly not classes, such as `images`, and say so."""
    if not _has_false_classes(dataset):
        return dataset
    warn(
        f"The folders {some(dataset.classes, 4)} do not look like classes, so their images get no label. "
        "Give the folder that contains the classes, or use --depth."
    )
    return replace(dataset, samples=[replace(sample, label=None) for sample in dataset.samples], classes=[])


def require_several_classes(dataset: Dataset, samples: Sequence[Sample]) -> None:
    """Raise if `samples`, the images of `dataset` that form the gallery, are all of one class."""
    classes = classes_of(samples)
    if len(classes) == 1:
        cause = why_no_classes(dataset) or f"Add images of other classes to {dataset.root}."
        raise KSPDError(f"Every match would be right, since the only class is {classes[0]!r}. {cause}")


def _file_size(path: Path) -> int | None:
    try:
        return file_of(path).stat().st_size
    except OSError:
        return None


def copies_among(measured: Sequence[Sample], others: Sequence[Sample]) -> dict[Path, Path]:
    """Map each image of `measured` that is an exact copy of an image of `others` to that image."""
    if not (measured and others):
        return {}
    # Copies have the same file size and box, so only files that share both need to be read.
    paths = [sample.path for sample in (*measured, *others)]
    sizes = {path: (_file_size(path), box_of(path)) for path in paths}
    repeated = {size for size, count in Counter(sizes.values()).items() if count > 1}
    measured_sizes = {sizes[sample.path] for sample in measured} & repeated
    candidates = [sample.path for sample in others if sizes[sample.path] in measured_sizes]
    candidate_sizes = {sizes[path] for path in candidates}

    digest = functools.cache(digest_of)
    by_digest = defaultdict(list)
    for path in candidates:
        by_digest[digest(path)].append(path)
    by_digest.pop(None, None)  # These files could not be read.

    copies = {}
    for sample in measured:
        if sizes[sample.path] not in candidate_sizes:
            continue
        for original in by_digest.get(digest(sample.path), ()):
            if original != sample.path:
                copies[sample.path] = original
                break
    return copies


def copies_note(copies: dict[Path, Path]) -> str:
    """Describe a result of `copies_among` that is not empty."""
    copy, original = next(iter(copies.items()))
    return (
        f"{len(copies):,} images to measure are identical to training or gallery images. "
        f"For example, {copy} is a copy of {original}."
    )


def without_copies(measured: Sequence[Sample], others: Sequence[Sample], drop: bool) -> list[Sample]:
    """Return `measured`, and warn of any copies of `others`. With `drop`, they are left out."""
    copies = copies_among(measured, others)
    if copies and drop:
        warn(f"{copies_note(copies)} They are left out of the figures. --keep-copies measures them.")
    elif copies:
        warn(f"{copies_note(copies)} They inflate the figures. --drop-copies leaves them out.")
    return [sample for sample in measured if not (drop and sample.path in copies)]


def fit_to_measure(dataset: Dataset) -> Dataset:
    """Check that metrics on `dataset` can be trusted, and return the dataset to use.

    It raises if the labels are not classes. It warns of val and test images that are copies of
    training images, and leaves them out if `dataset.drop_copies` is set.
    """
    require_real_classes(dataset)
    measured = [*dataset.split("val"), *dataset.split("test")]
    measured = without_copies(measured, dataset.split("train"), dataset.drop_copies)
    measured_paths = {sample.path for sample in measured}

    def is_kept(sample: Sample) -> bool:
        return sample.split in (None, "train") or sample.path in measured_paths

    return replace(dataset, samples=list(filter(is_kept, dataset.samples)))
