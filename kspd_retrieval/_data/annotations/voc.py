"""Reads Pascal VOC's XML, one file for each image. Its pixels count from 1, and a box includes its last ones."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from ..._errors import KSPDError
from ..sample import SPLITS
from .boxes import Marked, content_of, lines_of


def _parsed(file: Path) -> ElementTree.Element | None:
    content = content_of(file)
    if b"<annotation" not in content:
        return None
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        cause = f"{file} looks like Pascal VOC, but is not valid XML ({error})"
        raise KSPDError(f"{cause}. Export it again, as UTF-8.") from None
    return root if root.tag == "annotation" else None


def _image_of(file: Path, name: str, by_stem: dict[str, list[Path]]) -> Path:
    """An image has its annotation's name. Only failing that is `filename` used, since renaming leaves it stale."""
    is_stale = not name or file.with_name(Path(name).stem + file.suffix).exists()
    found = by_stem.get(file.stem) or (not is_stale and by_stem.get(Path(name).stem)) or [file.with_suffix("")]

    def nearness(image: Path) -> tuple[bool, int, bool]:
        return image.parent == file.parent, len({*image.parent.parts} & {*file.parent.parts}), image.name == name

    nearest = [image for image in found if nearness(image) == max(map(nearness, found))]
    nearest = [image for image in nearest if "JPEGImages" in image.parts] or nearest
    if len(nearest) > 1:
        raise KSPDError(f"{file} could describe {nearest[0]} or {nearest[1]}. Put it beside its image.")
    return nearest[0]


def read_voc(marked: Marked, files: Sequence[Path]) -> None:
    by_stem, annotated = defaultdict(list), set()
    for image in marked.images:
        by_stem[image.stem].append(image)
    for file in files:
        if file.suffix.lower() != ".xml" or (root := _parsed(file)) is None:
            continue
        marked.read.append(file)
        image = _image_of(file, root.findtext("filename", "").replace("\\", "/").rpartition("/")[2].strip(), by_stem)
        annotated.add(image)
        try:
            frame = float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0)
            for each in root.iterfind("object"):  # An object's parts lie deeper, and have boxes of their own.
                sides = (each.findtext(f"bndbox/{side}", "") for side in ("xmin", "ymin", "xmax", "ymax"))
                left, top, right, bottom = map(float, sides)
                marked.add(image, each.findtext("name", ""), (left - 1, top - 1, right, bottom), frame)
        except ValueError as error:
            raise KSPDError(f"{file} has a size or a bndbox that is not numbers ({error}). Export it again.") from None

    lists = [file for file in files if marked.read and file.parent.match("ImageSets/Main")]
    for name in ("trainval", *SPLITS):  # A later list wins.
        for file in (file for file in lists if file.name.lower() == f"{name}.txt"):
            images = (image for line in lines_of(file) for image in by_stem.get(line.rpartition("/")[2], ()))
            own = (image for image in images if image in annotated or "JPEGImages" in image.parts)
            marked.splits |= {i: SPLITS.get(name, "train") for i in own if i.is_relative_to(file.parents[2])}
