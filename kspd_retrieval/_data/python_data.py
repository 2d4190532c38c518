"""Turns a dataset in Python into a table in the cache folder, which is then read like any other.

Worker processes, resumed runs and indexes all need each image to be a lasting file. So an image
that is not a file yet is written to the cache once, under a name derived from its content.
"""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._console import progress
from .._errors import KSPDError, unknown
from .._files import absolute, atomically, digest_of
from .images import read_image
from .sample import ROLES_IN_SEARCH, SPLITS
from .tables import names as usual_names
from .tables import vouched_for

Example = tuple[Any, Any]
"""An image, and its label or None."""
_TABLES = "tables"
_CHANNEL_COUNTS = (1, 3, 4)  # Grey, RGB and RGBA.


def cache_folder() -> Path:
    if folder := os.environ.get("KSPD_CACHE"):
        return absolute(folder)
    return absolute(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kspd"))


def is_from_python(table: Path) -> bool:
    """Whether `as_table` wrote this table, which it names after the table's content.

    This does not call `cache_folder`, which fails for a user who has no home folder.
    """
    return table.parent.name == _TABLES and table.stem == digest_of(table)


def _hugging_face_examples(dataset: Any) -> Iterator[Example]:
    """Yield a Hugging Face dataset's images as their bytes or paths, without decoding them."""
    import datasets

    features = dataset.features
    names = list(features)

    def of_type(feature_type: type) -> list[str]:
        return [name for name in names if isinstance(features[name], feature_type)]

    def at_most_one(role: str, candidates: list[str]) -> str | None:
        if len(candidates) > 1:
            raise KSPDError(
                f"The dataset's {role} could be {' or '.join(map(repr, candidates))}. "
                "Keep only one of these columns, with remove_columns."
            )
        return candidates[0] if candidates else None

    image_column = at_most_one("image", of_type(datasets.Image))
    if image_column is None:
        raise KSPDError(
            f"None of the dataset's columns ({', '.join(names)}) has the type Image. "
            "Convert the column of images with cast_column."
        )
    named_as_labels = usual_names.in_first_group(names, usual_names.LABEL)
    label_column = at_most_one("label", named_as_labels or of_type(datasets.ClassLabel))

    columns = [image_column]
    if label_column:
        columns.append(label_column)
    selected = dataset.with_format(None).select_columns(columns)
    for row in selected.cast_column(image_column, datasets.Image(decode=False)):
        label = row.get(label_column)
        if label is not None and isinstance(features[label_column], datasets.ClassLabel):
            # A negative number marks an image with no label.
            label = features[label_column].int2str(label) if label >= 0 else None
        image = row[image_column]
        yield image["bytes"] or image["path"], label


def _as_example(item: Any) -> Example:
    """Accept a mapping with "image" and "label", a sequence of those two, or an image alone."""
    if isinstance(item, Mapping) and "image" in item:
        return item["image"], item.get("label")
    if isinstance(item, tuple | list):
        image, *rest = item
        return image, rest[0] if rest else None
    return item, None


def _indexed_examples(dataset: Any) -> Iterator[Example]:
    """Yield the examples of any dataset that has `len()` and `[i]`, such as one of torch's."""
    from torchvision.datasets import ImageFolder

    rows: Sequence[int] = range(len(dataset))
    while isinstance(dataset, torch.utils.data.Subset):
        rows = [int(dataset.indices[row]) for row in rows]
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    for row in rows:
        # A plain ImageFolder lists its files, so they are used directly. That skips its
        # transform, which is not needed: our models have their own preprocessing.
        item = dataset.samples[row] if type(dataset) is ImageFolder else dataset[row]
        image, label = _as_example(item)
        if isinstance(label, torch.Tensor | np.ndarray | np.generic):
            label = label.tolist()
        if not isinstance(label, str | int | None):
            raise KSPDError(
                f"The dataset's item {row} has the label {label!r}. A label must be one text or one whole number."
            )
        if isinstance(label, int) and classes is not None and 0 <= label < len(classes):
            label = classes[label]
        yield image, label


def _as_picture(array: Any) -> Image.Image:
    """Convert an array of shape (C, H, W), (H, W, C) or (H, W), of uint8 or floats in [0, 1]."""
    values = array.detach().cpu().numpy() if isinstance(array, torch.Tensor) else array
    if values.ndim == 3 and values.shape[0] in _CHANNEL_COUNTS:
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f" and values.size and values.min() >= 0 and values.max() <= 1:
        values = (values * 255).round().astype(np.uint8)
    has_channels = values.ndim == 3 and values.shape[2] in _CHANNEL_COUNTS
    if values.dtype != np.uint8 or not (values.ndim == 2 or has_channels):
        raise KSPDError(
            f"The dataset returns {array.dtype} arrays of the shape {tuple(array.shape)}, "
            "which are not images of uint8 or of floats from 0 to 1. "
            "Take its transform away: the model resizes and normalises images itself."
        )
    if has_channels and values.shape[2] == 1:
        values = values[:, :, 0]
    return Image.fromarray(values)


def _as_png(image: Any) -> bytes:
    if isinstance(image, torch.Tensor | np.ndarray):
        image = _as_picture(image)
    buffer = io.BytesIO()
    read_image(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _as_file(image: Any, digest_counts: Counter[str | None]) -> Path:
    """Return the image's own path, or write the image to the cache and return that path.

    An image that occurs twice gets two files, as it would in a folder. `digest_counts` records
    how often each has occurred so far.
    """
    if isinstance(image, str | os.PathLike):
        return absolute(image)
    content = image if isinstance(image, bytes) else _as_png(image)
    digest = digest_of(content)
    digest_counts[digest] += 1
    # The suffix is only for people who look at the cache. A file's format is read from its content.
    suffix = ".jpg" if content.startswith(b"\xff\xd8") else ".png"
    name = f"{digest}-{digest_counts[digest]}{suffix}"
    return cached_file(Path("images", str(digest)[:2], name), content)


def cached_file(name: Path, content: bytes) -> Path:
    file = cache_folder() / name
    if not file.exists():
        with atomically(file) as partial:
            partial.write_bytes(content)
    return file


def _require_dataset(dataset: Any) -> None:
    is_indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexable or isinstance(dataset, str | bytes):
        raise KSPDError(
            "DATA must be the path of a folder or a table, or a dataset that has len() and "
            f"returns (image, label), not {type(dataset).__name__}."
        )


def as_table(data: Any) -> Path:
    """Write a dataset to the cache as a CSV file, and return that file's path.

    Args:
        data: A dataset that has `len()` and returns (image, label) for `[i]`, a Hugging Face
            dataset, or a mapping from the names of splits to such datasets.
    """
    by_split = data if isinstance(data, Mapping) else {"": data}
    known_splits = [*SPLITS, *ROLES_IN_SEARCH]
    digest_counts = Counter[str | None]()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["path", "label", "split"])
    for split, dataset in by_split.items():
        _require_dataset(dataset)
        if split and str(split).lower() not in known_splits:
            raise unknown("split", split, known_splits)
        if hasattr(dataset, "features") and hasattr(dataset, "cast_column"):
            examples = _hugging_face_examples(dataset)
        else:
            examples = _indexed_examples(dataset)
        for image, label in progress(examples, "Reading the dataset", len(dataset)):
            writer.writerow([_as_file(image, digest_counts), "" if label is None else vouched_for(str(label)), split])
    content = text.getvalue().encode(errors="backslashreplace")
    return cached_file(Path(_TABLES, f"{digest_of(content)}.csv"), content)
