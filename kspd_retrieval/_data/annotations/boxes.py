"""Collects the objects that annotations mark, in whichever format, as samples."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..._console import some
from ..._errors import KSPDError
from ..._files import box_of, file_of, pixel_box, with_box
from ..images import shape_of
from ..sample import SPLITS, Sample, as_label, part_in

Sides = tuple[float, float, float, float]
"""Left, top, right and bottom."""
MAX_BYTES = 2**31


def content_of(file: Path) -> bytes:
    if file.stat().st_size > MAX_BYTES:
        raise KSPDError(f"{file} has over {MAX_BYTES // 2**30} GB. Split it.")
    return file.read_bytes()


def lines_of(file: Path) -> list[str]:
    try:
        return [line.strip() for line in content_of(file).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise KSPDError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None


def split_in(*names: str, among: Sequence[str] = ()) -> str | None:
    """Return the split that the first of these names of files or folders to mention one does."""
    parts = (part_in(name, among) or "" for name in names)
    return next(filter(None, map(SPLITS.get, parts)), None)


@dataclass
class Marked:
    """What the annotations under `root` mark.

    Attributes:
        images: Every image under `root`.
        read: The annotation files that were used.
        splits: The splits that the annotations give to images. Others have that of their folder.
        scenes: The scenes that they give to images.
    """

    root: Path
    images: list[Path]
    read: list[Path] = field(default_factory=list)
    splits: dict[Path, str] = field(default_factory=dict)
    scenes: dict[Path, str | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _samples: dict[Path, Sample] = field(default_factory=dict)
    _disputed: set[Path] = field(default_factory=set)
    _left_out: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self._shape_of = functools.lru_cache(1)(shape_of)

    def leave_out(self, image: Path, reason: str) -> None:
        self._left_out[reason].append(image)

    def add(self, image: Path, label: str, sides: Sides | None, frame: tuple[float, float] | None) -> None:
        """Add an object, or with no `sides` a whole image. `frame` is the size that they are measured in."""
        box = None
        if sides:
            if not (shape := self._shape_of(image)):
                return self.leave_out(image, "whose image is missing or cannot be read")
            frame = frame if frame and all(frame) else shape
            across, down = shape[0] / frame[0], shape[1] / frame[1]
            if frame != (1, 1) and abs(across / down - 1) > 0.02:
                reason = "whose image has another shape than they state. It was cropped, or its EXIF turns it"
                return self.leave_out(image, reason)
            left, top, right, bottom = sides
            try:
                box = pixel_box(left * across, top * down, min(right * across, shape[0]), min(bottom * down, shape[1]))
            except ValueError:
                return self.leave_out(image, "that cover under two pixels of their image")
        sample = Sample(with_box(image, box), as_label(label))
        if self._samples.setdefault(sample.path, sample) != sample:
            self._disputed.add(sample.path)
            self.leave_out(image, "that give two labels to the same pixels")

    def finish(self) -> list[Sample]:
        """Return the objects, and then the unmarked images that lie beside theirs. This completes `notes`."""
        for reason, images in self._left_out.items():
            names = some(list(dict.fromkeys(image.name for image in images)), 3)
            self.notes.append(f"Left out {len(images):,} annotations {reason}: {names}.")
        objects = [sample for path, sample in self._samples.items() if path not in self._disputed]
        if not objects:
            raise KSPDError(f"{some(self.read, 3)} mark no usable object. {' '.join(self.notes)}".strip())
        objects.sort(key=lambda sample: (file_of(sample.path), box_of(sample.path) or ()))
        marked = {file_of(path) for path in self._samples}.union(*self._left_out.values())
        folders = {image.parent for image in (*marked, *self.splits)}
        if others := sorted({image.parent for image in self.images} - folders):
            self.notes.append(f"Skipped the images in {some(others, 3)}, since none of them is annotated.")
        unmarked = [Sample(image) for image in self.images if image.parent in folders and image not in marked]
        return list(map(self._placed, (*objects, *unmarked)))

    def _placed(self, sample: Sample) -> Sample:
        image = file_of(sample.path)
        folders = image.parent.relative_to(self.root).parts if image.is_relative_to(self.root) else ()
        return replace(sample, split=self.splits.get(image) or split_in(*folders), scene=self.scenes.get(image))
