"""Reads YOLO's text files, one for each image. A row is a class's number, and then a box in fractions of the image."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..._errors import KSPDError
from ..._files import absolute
from .boxes import Marked, Sides, lines_of

ROW = re.compile(r"\d+(\.0+)?(\s+-?[\d.]+(e-?\d+)?){4,}")
NAMES = re.compile(r"classes\.txt|.*\.names|_darknet\.labels")


def _settings_in(file: Path) -> dict[str, Any] | None:
    import yaml

    lines = lines_of(file) and file.read_text(encoding="utf-8-sig")
    if not lines or not re.search(r"\bnames['\"]?\s*:", lines):
        return None
    try:
        settings = yaml.load(lines, yaml.BaseLoader)  # It leaves `no` and `007` as text.
    except (yaml.YAMLError, RecursionError) as error:
        raise KSPDError(f"{file} looks like YOLO's, but is not valid YAML: {' '.join(str(error).split())}") from None
    return settings if isinstance(settings, dict) and isinstance(settings.get("names"), list | dict) else None


def _read_splits(marked: Marked, file: Path, settings: dict[str, Any]) -> None:
    """`path` is often another machine's, and Roboflow writes one `../` too many. Ultralytics allows for both."""
    bases = [file.parent / str(settings.get("path", "")), file.parent]
    for split in ("test", "val", "train"):  # An image that is in two splits is trained on.
        entries = settings.get(split) or []
        for entry in map(str, entries if isinstance(entries, list) else [entries]):
            places = (absolute(base / name) for name in (entry, entry.removeprefix("../")) for base in bases)
            place = next((place for place in places if place.is_relative_to(marked.root) and place.exists()), None)
            if place and place.is_file():
                names = {line.replace("\\", "/").rpartition("/")[2] for line in lines_of(place)}
                listed = {absolute(place.parent / line) for line in lines_of(place)}.intersection(marked.images)
                marked.splits |= dict.fromkeys(listed or (i for i in marked.images if i.name in names), split)
            elif place:
                marked.splits |= dict.fromkeys((i for i in marked.images if i.is_relative_to(place)), split)


def _sides(values: list[float], has_keypoints: bool) -> Sides:
    """Four values are a centre and a size, and a fifth is a confidence. More are the corners of an outline."""
    coordinates = values[:4] if has_keypoints or len(values) < 6 else values[: len(values) // 2 * 2]
    if not all(-0.01 <= value <= 1.01 for value in coordinates):
        raise ValueError("its coordinates are not fractions from 0 to 1")
    if len(coordinates) > 4:
        return min(coordinates[::2]), min(coordinates[1::2]), max(coordinates[::2]), max(coordinates[1::2])
    x, y, width, height = coordinates
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _text_of(image: Path, texts: set[Path]) -> Path | None:
    """It lies where the image would if its last folder `images` were `labels`, or else beside it."""
    before, images, after = image.with_suffix(".txt").as_posix().rpartition("/images/")
    places = [Path(f"{before}/labels/{after}")] if images else []
    return next((place for place in (*places, image.with_suffix(".txt")) if place in texts), None)


def read_yolo(marked: Marked, files: Sequence[Path]) -> None:
    texts = {file for file in files if file.suffix == ".txt"}
    pairs = [(image, text) for image in (marked.images if texts else ()) if (text := _text_of(image, texts))]
    described = {f: s for f in files if pairs and f.suffix.lower() in (".yaml", ".yml") if (s := _settings_in(f))}
    lists = described or {f: {"names": lines_of(f)} for f in files if pairs and NAMES.fullmatch(f.name)}
    if not lists:
        return
    (source, settings), *others = lists.items()
    if rivals := [file for file, other in others if other["names"] != settings["names"]]:
        raise KSPDError(f"{source} and {rivals[0]} name YOLO's classes differently. Give one of them as DATA.")
    names = settings["names"]
    labels = {str(number): name for number, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    marked.read += [*lists, *(text for _, text in pairs)]
    _read_splits(marked, source, settings)
    for image, text in pairs:
        for number, line in enumerate(lines_of(text), 1):
            if not line:
                continue
            try:
                if not ROW.fullmatch(line):
                    raise ValueError("it is not a class's number and at least four coordinates")
                kind, *values = map(float, line.split())
                if not isinstance(label := labels.get(str(int(kind))), str):
                    raise ValueError(f"{source.name} names no class {int(kind)}")
                marked.add(image, label, _sides(values, "kpt_shape" in settings), (1, 1))
            except ValueError as error:
                raise KSPDError(f"{text}, line {number} is not valid YOLO: {error}. Export it again.") from None
