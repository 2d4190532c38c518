"""The benchmarks whose test images are queries and a gallery."""

import re
from pathlib import Path

from .sample import Dataset, Role, Sample, classes_of
from .walking import listing

_MARKET_FOLDERS: dict[str, tuple[str, Role | None]] = {
    "bounding_box_train": ("train", None),
    "query": ("test", "query"),
    "bounding_box_test": ("test", "gallery"),
}
_JUNK = "-1"


def in_shop(root: Path) -> Dataset:
    """The list is in Eval/ or beside img/, which the official archive puts in Img/."""
    (table,) = [*root.glob("Eval/list_eval_partition.txt"), *root.glob("list_eval_partition.txt")][:1]
    images = root / "Img" if (root / "Img/img").is_dir() else root
    rows = (line.split() for line in table.read_text(encoding="utf-8-sig").splitlines()[2:] if line.strip())
    parts: dict[str, tuple[str, Role | None]] = {"train": ("train", None)}
    parts |= {"query": ("test", "query"), "gallery": ("test", "gallery")}
    samples = [Sample(images / path, item, parts[part][0], role=parts[part][1]) for path, item, part in rows]
    return Dataset(root, samples, classes_of(samples))


def market(root: Path) -> Dataset:
    """A file's name begins with the person and the camera. Junk is left out, and person 0000 stays as a distractor."""
    samples = []
    for folder, (split, role) in _MARKET_FOLDERS.items():
        for path in listing(root / folder)[0]:
            if not (parts := re.match(r"(-?\d+)_c(\d+)", path.name)):
                raise ValueError(f"{path.name} does not begin with a person and a camera")
            if parts[1] != _JUNK:
                scene = role and f"{parts[1]} on camera {parts[2]}"
                samples.append(Sample(path, parts[1], split, meta={"camera": parts[2]}, role=role, scene=scene))
    return Dataset(root, samples, classes_of(samples))
