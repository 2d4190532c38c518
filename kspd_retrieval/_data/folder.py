"""DATA as a folder: sub-folders are labels, and `train/`, `val/`, `test/`, `query/` and `gallery/` are splits."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from .._console import some
from .doubts import FOLDER
from .sample import ROLES_IN_SEARCH, SPLITS, Dataset, Sample, as_label, classes_of
from .walking import listing, walk


def _ways(folder: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each image, with the folders on the way to it."""
    start = len(folder.parts)
    return ((path, path.parts[start:-1]) for path in walk(folder, frozenset()))


def _parts_among(folders: list[Path]) -> list[Path]:
    """Those that are splits. Beside `car/` and `bus/`, a `train/` that holds no folders is a class."""
    has_both_roles = {ROLES_IN_SEARCH.get(folder.name.lower()) for folder in folders} >= {"query", "gallery"}
    names = {*SPLITS, *(ROLES_IN_SEARCH if has_both_roles else ())}
    parts = [folder for folder in folders if folder.name.lower() in names]
    return parts if parts == folders or any(listing(folder)[1] for folder in parts) else []


def read_folder(root: Path, depth: int | Literal["all"] | None = None) -> Dataset:
    """An image's label is the first `depth` folders on the way to it. Deeper folders only hold it.

    With no `depth` it is the first folder, and the user is told of any doubt about that.
    """
    images, folders = listing(root)
    parts, samples, notes = _parts_among(folders), [], []
    deeper: dict[str | None, set[str]] = {}
    for part in parts or [root]:
        role = ROLES_IN_SEARCH.get(part.name.lower()) if parts else None
        split = ("test" if role else SPLITS[part.name.lower()]) if parts else None
        for path, way in _ways(part):
            label = as_label("/".join(name.strip() for name in (way if depth == "all" else way[: depth or 1])))
            samples.append(Sample(path, label, split, role=role))
            deeper.setdefault(label, set()).add("/".join(way))
    others = [folder for folder in folders if folder not in parts]
    if parts and (outside := images + [folder for folder in others if any(walk(folder, frozenset()))]):
        notes.append(f"Passed over {some([path.name for path in outside])}: {root} has splits, and these are in none.")
    if not depth and (nested := [sorted(ways) for ways in deeper.values() if len(ways) > 1]):
        notes.append(
            f"The images of {some(nested[0], 3)} count as one class. "
            "If those deeper folders are the classes, give --depth all, or in a recipe data.depth=all."
        )
    has_cameras = any(sample.role and re.match(r"-?\d+_c\d", sample.path.name) for sample in samples)
    if has_cameras or (root / "list_query.txt").exists():
        notes.append(
            f"{root} looks like a re-identification set, and as a folder it is not measured by its official protocol. "
            "For that, give Market-1501's own layout, or a table with the columns path, label, split and camera."
        )
    classes = classes_of(samples)
    kind = "a folder" if not classes else f"{FOLDER} at the depth {depth}" if depth else FOLDER
    return Dataset(root, samples, classes, kind=kind, notes=notes)
