"""Reads the benchmarks whose test images are divided into queries and a gallery."""

import re
from pathlib import Path

from .sample import Dataset, Role, Sample, classes_of
from .walking import listing

# Each benchmark's own names for its subsets, with the split and the role that they stand for.
_IN_SHOP_STATUSES: dict[str, tuple[str, Role | None]] = {
    "train": ("train", None),
    "query": ("test", "query"),
    "gallery": ("test", "gallery"),
}
_MARKET_FOLDERS: dict[str, tuple[str, Role | None]] = {
    "bounding_box_train": ("train", None),
    "query": ("test", "query"),
    "bounding_box_test": ("test", "gallery"),
}
_JUNK_PERSON = "-1"


def in_shop(root: Path) -> Dataset:
    """Read In-Shop. Officially the list is in Eval/ and img/ is in Img/, but copies vary."""
    lists = [*root.glob("Eval/list_eval_partition.txt"), *root.glob("list_eval_partition.txt")]
    images = root / "Img" if (root / "Img/img").is_dir() else root
    lines = lists[0].read_text(encoding="utf-8-sig").splitlines()
    samples = []
    for line in lines[2:]:  # The first two lines are the number of rows and the header.
        if not line.strip():
            continue
        path, item, status = line.split()
        split, role = _IN_SHOP_STATUSES[status]
        samples.append(Sample(images / path, item, split, role=role))
    return Dataset(root, samples, classes_of(samples))


def market(root: Path) -> Dataset:
    """Read Market-1501, where a file's name begins with the person and the camera.

    Junk images are left out. Those of the person 0000 stay in the gallery, as distractors.
    """
    samples = []
    for folder, (split, role) in _MARKET_FOLDERS.items():
        for path in listing(root / folder).images:
            match = re.match(r"(-?\d+)_c(\d+)", path.name)
            if not match:
                raise ValueError(f"{path.name} does not begin with a person and a camera")
            person, camera = match.groups()
            if person == _JUNK_PERSON:
                continue
            scene = f"{person} on camera {camera}" if role else None
            meta = {"camera": camera}
            samples.append(Sample(path, person, split, meta=meta, role=role, scene=scene))
    return Dataset(root, samples, classes_of(samples))
