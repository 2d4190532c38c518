"""Reads YOLO's text files, one for each image. A row is a class's number, and then a box in fractions of the image."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..._console import some
from ..._errors import KSPDError
from ..._files import absolute
from ..sample import SPLITS
from ..walking import walk
from .boxes import Marked, Sides, lines_of, split_in

_ROW = re.compile(r"[\d.eE+-]+(\s+[\d.eE+-]+){4,}")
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


def _settings_beside(names: Path, files: Sequence[Path]) -> dict[str, Any]:
    """Darknet's lists of images, such as `valid.txt`, lie beside its list of classes."""
    lists = (file for file in files if file.parent == names.parent and file.suffix == ".txt")
    return {"names": lines_of(names)} | {SPLITS[f.stem.lower()]: f.name for f in lists if f.stem.lower() in SPLITS}


def _endings(path: str) -> Iterator[str]:
    """Yield a path's endings, the longest first. It is often another machine's, and Roboflow adds a `../`."""
    parts = path.split("/")
    return ("/".join(parts[start:]) for start in range(len(parts)) if parts[start] not in ("", ".."))


def _places(source: Path, settings: dict[str, Any]) -> list[tuple[str, Path]]:
    """Return each split's folders and lists. An image that is in two is trained on, so `train` comes last."""
    entries = [
        (SPLITS[key], str(entry).replace("\\", "/"))
        for key in reversed(SPLITS)
        for entry in (settings[key] if isinstance(settings.get(key), list) else [settings.get(key)])
        if entry
    ]
    here, path = source.parent, str(settings.get("path", ""))

    def as_stated(entry: str) -> Iterator[Path]:
        return (base / path / entry for base in (here, here.parent) if path or base == here)

    def nearby(entry: str) -> Iterator[Path]:
        split = split_in(*entry.split("/")[::-1])
        return (here / ending for ending in _endings(entry) if split_in(*ending.split("/")[::-1]) == split)

    for candidates in (as_stated, nearby) if (here / path).resolve() != here.resolve() else (nearby, as_stated):
        found = ((split, next(filter(os.path.exists, candidates(entry)), None)) for split, entry in entries)
        if places := [(split, absolute(place)) for split, place in found if place]:
            return places
    return []


def _listed_in(file: Path, marked: Marked) -> Iterator[Path]:
    by_name = defaultdict(list)
    for image in marked.images:
        by_name[image.name].append(image)
    for line in (line.replace("\\", "/") for line in lines_of(file) if line):
        places = (absolute(base / ending) for ending in (line, *_endings(line)) for base in (file.parent, marked.root))
        found = [*islice(filter(os.path.isfile, places), 1)] or by_name[line.rpartition("/")[2]]
        if len(found) > 1:
            raise KSPDError(f"In {file}, {line!r} could be {found[0]} or {found[1]}. Write the whole path.")
        yield from found


def _keep_the_listed(marked: Marked, source: Path, settings: dict[str, Any]) -> None:
    """Other images may be another set's, with other classes under the same numbers."""
    for split, place in _places(source, settings):
        marked.read += [place] * place.is_file()
        marked.splits |= dict.fromkeys(_listed_in(place, marked) if place.is_file() else walk(place), split)
    if marked.splits:
        if others := sorted({image.parent for image in marked.images if image not in marked.splits}):
            marked.notes.append(f"Skipped images in {some(others, 3)}, which are in no split of {source.name}.")
        marked.images = sorted(marked.splits)


def _sides(values: list[float], has_keypoints: bool) -> Sides:
    """Four values are a centre and a size, and a fifth is a confidence. More are the corners of an outline."""
    if has_keypoints or len(values) < 6:
        x, y, width, height = values[:4]
        if not all(-0.01 <= value <= 1.01 for value in values[:4]):
            raise ValueError("its coordinates are not fractions from 0 to 1")
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2
    corners = values[: len(values) // 2 * 2]
    if not all(-0.5 <= value <= 1.5 for value in corners):  # A turned box may reach past the edge.
        raise ValueError("its outline is not fractions from 0 to 1, and no `kpt_shape` says that it has keypoints")
    return min(corners[::2]), min(corners[1::2]), max(corners[::2]), max(corners[1::2])


def _text_of(image: Path) -> Path | None:
    """It lies where the image would if its last folder `images` were `labels`, or else beside it."""
    before, images, after = image.with_suffix(".txt").as_posix().rpartition("/images/")
    places = [Path(f"{before}/labels/{after}")] if images else []
    return next(filter(Path.is_file, (*places, image.with_suffix(".txt"))), None)


def read_yolo(marked: Marked, files: Sequence[Path]) -> None:
    described = {f: s for f in files if f.suffix.lower() in (".yaml", ".yml") if (s := _settings_in(f))}
    lists = described or {f: _settings_beside(f, files) for f in files if NAMES.fullmatch(f.name)}
    if not lists:
        return
    (source, settings), *others = lists.items()
    _keep_the_listed(marked, source, settings)
    if not (pairs := [(image, text) for image in marked.images if (text := _text_of(image))]):
        marked.read.clear()
        return
    if rivals := [file for file, other in others if other["names"] != settings["names"]]:
        raise KSPDError(f"{source} and {rivals[0]} name YOLO's classes differently. Give one of them as DATA.")
    names = settings["names"]
    labels = {str(number): name for number, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    marked.read += [*lists, *(text for _, text in pairs)]
    for image, text in pairs:
        for number, line in enumerate(lines_of(text), 1):
            if not line:
                continue
            try:
                if not _ROW.fullmatch(line):
                    raise ValueError("it is not a class's number and at least four coordinates")
                kind, *values = map(float, line.split())
                if not isinstance(label := labels.get(f"{kind:.15g}"), str):
                    raise ValueError(f"{source.name} names no class {kind:.15g}")
                marked.add(image, label, _sides(values, "kpt_shape" in settings), (1, 1))
            except ValueError as error:
                raise KSPDError(f"{text}, line {number} is not valid YOLO: {error}. Export it again.") from None
