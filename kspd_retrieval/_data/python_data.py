"""Datasets in Python as DATA. Each becomes a table in the cache, so that it is then read as any other.

Workers, resuming and an index all need an image to be a file that lasts. One that is no file yet is written once,
under a name that its content gives.
"""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterator, Mapping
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
from .tables import names as usual

Example = tuple[Any, Any]
"""An image, and its label or None."""


def cache_folder() -> Path:
    return absolute(os.environ.get("KSPD_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kspd"))


def _of_hugging_face(dataset: Any) -> Iterator[Example]:
    """Its files are taken as they are, with no decoding."""
    import datasets

    def only(kind: str, names: list[str]) -> str | None:
        if len(names) > 1:
            raise KSPDError(f"The dataset's {kind} could be {' or '.join(map(repr, names))}. Use remove_columns.")
        return names[0] if names else None

    features, names = dataset.features, list(dataset.features)
    if (image := only("image", [n for n in names if isinstance(features[n], datasets.Image)])) is None:
        raise KSPDError(f"None of the dataset's columns ({', '.join(names)}) is an Image. Use cast_column for that.")
    named = next(filter(None, (usual.among(names, group) for group in usual.LABEL)), [])
    label = only("label", named or [n for n in names if isinstance(features[n], datasets.ClassLabel)])
    columns = dataset.with_format(None).select_columns([image, *filter(None, [label])])
    for row in columns.cast_column(image, datasets.Image(decode=False)):
        value = row.get(label)
        if value is not None and isinstance(features[label], datasets.ClassLabel):
            value = features[label].int2str(value) if value >= 0 else None
        yield row[image]["bytes"] or row[image]["path"], value


def _of_any(dataset: Any) -> Iterator[Example]:
    from torchvision.datasets import ImageFolder

    rows = range(len(dataset))
    while isinstance(dataset, torch.utils.data.Subset):
        rows, dataset = [int(dataset.indices[row]) for row in rows], dataset.dataset  # type: ignore[assignment]
    classes = getattr(dataset, "classes", None)
    for row in rows:
        # The files of a plain ImageFolder are at hand. Its transform is for a model, and ours has its own.
        item = dataset.samples[row] if type(dataset) is ImageFolder else dataset[row]
        if isinstance(item, Mapping) and "image" in item:
            item = item["image"], item.get("label")
        image, label = (*item, None)[:2] if isinstance(item, tuple | list) else (item, None)
        if isinstance(label, torch.Tensor | np.ndarray | np.generic):
            label = label.tolist()
        if not isinstance(label, str | int | None):
            raise KSPDError(f"The dataset's item {row} has the label {label!r}. Give one text or one whole number.")
        is_number = isinstance(label, int) and classes is not None and 0 <= label < len(classes)
        yield image, classes[label] if classes is not None and is_number else label


def _as_picture(array: Any) -> Image.Image:
    """From (3, H, W), (H, W, 3) or (H, W), in bytes or from 0 to 1."""
    values = array.detach().cpu().numpy() if isinstance(array, torch.Tensor) else array
    if values.ndim == 3 and values.shape[0] in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind == "f" and values.size and values.min() >= 0 and values.max() <= 1:
        values = (values * 255).round().astype(np.uint8)
    if values.dtype != np.uint8 or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (1, 3, 4))):
        raise KSPDError(
            f"The dataset gives {array.dtype} arrays of the shape {tuple(array.shape)}, which are not pictures in "
            "bytes or from 0 to 1. Take its transform away: the model resizes and normalises for itself."
        )
    return Image.fromarray(values[:, :, 0] if values.shape[2:] == (1,) else values)


def _as_file(image: Any, seen: Counter[str | None]) -> Path:
    """An image that comes twice gets two files, as it would have in a folder."""
    if isinstance(image, str | os.PathLike):
        return absolute(image)
    if not isinstance(image, bytes):
        picture = read_image(_as_picture(image) if isinstance(image, torch.Tensor | np.ndarray) else image)
        picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        image = buffer.getvalue()
    seen[digest := digest_of(image)] += 1
    suffix = ".jpg" if image.startswith(b"\xff\xd8") else ".png"  # Only for the eye: files are read by their content.
    return _kept(Path("images", str(digest)[:2], f"{digest}-{seen[digest]}{suffix}"), image)


def _kept(name: Path, content: bytes) -> Path:
    if not (file := cache_folder() / name).exists():
        with atomically(file) as partial:
            partial.write_bytes(content)
    return file


def as_table(data: Any) -> Path:
    """`data` has `len()` and gives (image, label) for `[i]`, or it maps the names of splits to such datasets."""
    parts = data if isinstance(data, Mapping) else {"": data}
    writer, seen = csv.writer(text := io.StringIO()), Counter[str | None]()
    writer.writerow(["path", "label", "split"])
    for split, dataset in parts.items():
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, str | bytes):
            raise KSPDError(
                "DATA is the path of a folder or a table, or a dataset with len() that gives (image, label), "
                f"not {type(dataset).__name__}."
            )
        if split and str(split).lower() not in (known := [*SPLITS, *ROLES_IN_SEARCH]):
            raise unknown("split", split, known)
        is_hugging_face = hasattr(dataset, "features") and hasattr(dataset, "cast_column")
        examples = _of_hugging_face(dataset) if is_hugging_face else _of_any(dataset)
        for image, label in progress(examples, "Reading the dataset", len(dataset)):
            writer.writerow([_as_file(image, seen), label, split])
    content = text.getvalue().encode(errors="backslashreplace")
    return _kept(Path("tables", f"{digest_of(content)}.csv"), content)
