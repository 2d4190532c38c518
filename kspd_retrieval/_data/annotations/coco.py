"""Reads COCO's JSON. A `bbox` is left, top, width and height, in pixels from 0. Without one, the image is labelled."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._errors import KSPDError
from ..sample import as_scene
from ..tables import Locator
from .boxes import Marked, Sides, content_of, split_in

_KEYS = ("images", "annotations", "categories")


def _looks_like_coco(file: Path) -> bool:
    content = content_of(file)
    is_panoptic = b'"segments_info"' in content
    return not is_panoptic and all(f'"{key}"'.encode() in content for key in _KEYS[:2])


def _parsed(file: Path) -> dict[str, Any] | None:
    try:
        parsed = json.loads(content_of(file))
    except (ValueError, RecursionError) as error:
        raise KSPDError(f"{file} looks like COCO, but is not valid JSON ({error}). Export it again.") from None
    return parsed if isinstance(parsed, dict) and all(isinstance(parsed.get(key), list) for key in _KEYS) else None


def _home(marked: Marked, file: Path, names: list[str]) -> Path:
    """Return the nearest folder above the file that has some of its images. Other exports may reuse their names."""
    wanted = {name.rpartition("/")[2] for name in names}
    folders = {image.parent for image in marked.images if image.name in wanted}
    above = (folder for folder in file.parents if folder.is_relative_to(marked.root))
    return next((home for home in above if any(each.is_relative_to(home) for each in folders)), marked.root)


def _sides(annotation: dict[str, Any]) -> Sides:
    """CVAT gives a turned box as it was before, and the degrees by which it was turned about its centre."""
    left, top, width, height = map(float, annotation["bbox"])
    attributes = annotation.get("attributes")
    angle = math.radians(float(attributes.get("rotation") or 0)) if isinstance(attributes, dict) else 0
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    wider, taller = (width * cos + height * sin - width) / 2, (height * cos + width * sin - height) / 2
    return left - wider, top - taller, left + width + wider, top + height + taller


def _read(marked: Marked, file: Path, coco: dict[str, Any], stems: Sequence[str]) -> None:
    split = split_in(file.stem, *reversed(file.parent.relative_to(marked.root).parts), among=stems)
    labels = {category["id"]: str(category["name"]) for category in coco["categories"]}
    names = [image["file_name"].replace("\\", "/") for image in coco["images"]]
    locate, images = Locator(file, names, _home(marked, file, names)), {}
    marked.notes += filter(None, [locate.note])
    for image, name in zip(coco["images"], names, strict=True):
        path = locate(name, [split or ""])
        images[image["id"]] = path, (float(image.get("width") or 0), float(image.get("height") or 0))
        marked.scenes[path] = as_scene(str(image.get("seq_id") or ""))  # COCO Camera Traps names a burst so.
        if split and len(stems) > 1 and marked.splits.setdefault(path, split) != split:
            raise KSPDError(f"{file} puts {name} in {split}, and another file does not. Give one of them as DATA.")
    if len(images) < len(names):
        raise ValueError("two images have the same id")
    for annotation in sorted(coco["annotations"], key=lambda each: str(each["image_id"])):
        path, frame = images[annotation["image_id"]]
        sides = _sides(annotation) if annotation.get("bbox") else None
        if annotation.get("iscrowd") in (1, "1"):
            marked.leave_out(path, "of crowds")
        elif annotation.get("segmentation") and not sides:
            marked.leave_out(path, "that have an outline but no bbox")
        else:
            marked.add(path, labels[annotation["category_id"]], sides, frame)


def read_coco(marked: Marked, files: Sequence[Path]) -> None:
    """As with tables, a file's name gives a split only if there are several files."""
    files = [file for file in files if file.suffix.lower() == ".json" and _looks_like_coco(file)]
    for file in files:
        if coco := _parsed(file):
            marked.read.append(file)
            try:
                _read(marked, file, coco, [each.stem for each in files])
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"the key or id {error} is missing" if isinstance(error, KeyError) else error
                raise KSPDError(f"{file} is not valid COCO: {cause}. Export it again.") from None
