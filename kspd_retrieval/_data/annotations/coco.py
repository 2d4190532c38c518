"""Reads COCO's JSON. A `bbox` is left, top, width and height, in pixels from 0. Without one, the image is labelled."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._errors import KSPDError
from ..tables import Locator
from .boxes import Marked, content_of, split_in

_KEYS = ("images", "annotations", "categories")


def _parsed(file: Path) -> dict[str, Any] | None:
    content = content_of(file)
    if not all(f'"{key}"'.encode() in content for key in _KEYS[:2]):
        return None
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise KSPDError(f"{file} looks like COCO, but is not valid JSON ({error}). Export it again.") from None
    return parsed if isinstance(parsed, dict) and all(isinstance(parsed.get(key), list) for key in _KEYS) else None


def _read(marked: Marked, file: Path, coco: dict[str, Any]) -> None:
    split = split_in(file.stem, *reversed(file.parent.relative_to(marked.root).parts))
    labels = {category["id"]: str(category["name"]) for category in coco["categories"]}
    names = [image["file_name"].replace("\\", "/") for image in coco["images"]]
    locate, images = Locator(file, names, marked.root), {}
    marked.notes += filter(None, [locate.note])
    for image, name in zip(coco["images"], names, strict=True):
        path = locate(name, [split or ""])
        images[image["id"]] = path, (float(image.get("width") or 0), float(image.get("height") or 0))
        if split and marked.splits.setdefault(path, split) != split:
            raise KSPDError(f"{file} puts {name} in {split}, and another file does not. Give one of them as DATA.")
    if len(images) < len(names):
        raise ValueError("two images have the same id")
    for annotation in sorted(coco["annotations"], key=lambda each: str(each["image_id"])):
        (path, frame), sides = images[annotation["image_id"]], None
        if annotation.get("bbox"):
            left, top, width, height = map(float, annotation["bbox"])
            sides = left, top, left + width, top + height
        if annotation.get("iscrowd") in (1, "1"):
            marked.leave_out(path, "of crowds")
        elif annotation.get("segmentation") and not sides:
            marked.leave_out(path, "that have an outline but no bbox")
        else:
            marked.add(path, labels[annotation["category_id"]], sides, frame)


def read_coco(marked: Marked, files: Sequence[Path]) -> None:
    for file in files:
        if file.suffix.lower() == ".json" and (coco := _parsed(file)):
            marked.read.append(file)
            try:
                _read(marked, file, coco)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                cause = f"the key or id {error} is missing" if isinstance(error, KeyError) else error
                raise KSPDError(f"{file} is not valid COCO: {cause}. Export it again.") from None
