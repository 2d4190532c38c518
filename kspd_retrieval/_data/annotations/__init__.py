"""Reads DATA that is annotated as COCO, YOLO or Pascal VOC, and names the annotation files that are not read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..._console import some
from ..._errors import KSPDError
from ..._files import file_of
from ..doubts import FOLDER, has_real_classes
from ..sample import SPLITS, Dataset, classes_of
from ..tables import names_an_image
from ..tables_inside import is_named_as_table
from ..walking import walk
from .boxes import Marked, lines_of
from .coco import read_coco
from .voc import read_voc
from .yolo import NAMES, read_yolo

_READERS = {"COCO": read_coco, "YOLO": read_yolo, "Pascal VOC": read_voc}
EXTENSIONS = (".json", ".yaml", ".yml", ".names", ".xml")
_OPAQUE = (".xls", ".xlsm", ".xlsb", ".ods", ".manifest", ".parquet", ".tfrecord", ".mat", ".ndjson")
_TABLES = (".csv", ".tsv", ".jsonl", ".xlsx")
_SUFFIXES = frozenset((*EXTENSIONS, *_OPAQUE, *_TABLES, ".txt", ".labels"))
_SIGNS = re.compile(
    r'"(shapes|annotations?|regions|b?box(es)?|labels?|objects|choices?|categories)"\s*:|<annotations?\b', re.IGNORECASE
)
_NUMBERS = re.compile(r"(?<![^\s,])([\d.e+-]+[\s,]+){3}[\d.]")
_FORMATS = "kspd reads COCO, Pascal VOC, a table, and YOLO with the `names` in its data.yaml or classes.txt."


def _names_images(text: str) -> bool:
    return any(map(names_an_image, re.split(r"[\s,;\"'<>]+", text)))


def _may_annotate(file: Path, root: Path) -> bool:
    suffix, folder = file.suffix.lower(), file.parent
    if suffix in _TABLES or is_named_as_table(file):  # Those at the top have been tried as tables.
        is_tried = folder == root or (folder.parent == root and folder.name.lower() in SPLITS)
        if is_tried or suffix in _TABLES:
            return not is_tried
    with suppress(OSError), file.open(encoding="utf-8-sig", errors="replace") as stream:
        start = stream.read(2**14)
        if suffix == ".txt":
            line = start.partition("\n")[0][:1000]
            return bool(_NUMBERS.search(line)) or (_names_images(line) and len(line.split()) > 1)
        return suffix in _OPAQUE or bool(_SIGNS.search(start)) or "annot" in file.name.lower() or _names_images(start)
    return False


def _read(root: Path, images: list[Path], files: Sequence[Path]) -> tuple[Dataset, list[Path]] | None:
    """Return the dataset of the first format that is present, and the files that it was read from."""
    for name, read in _READERS.items():
        read(marked := Marked(root, images), files)
        if marked.read:
            samples = marked.finish()
            kind = f"{name} annotations"
            return Dataset(root, samples, classes_of(samples), ["label"], kind, notes=marked.notes), marked.read
    return None


def _only_repeats(annotated: Dataset, folder: Dataset) -> bool:
    """Whether the annotated images lie in several classes' folders, and no folder has two of their labels."""
    folder_of, labels = {sample.path: sample.label for sample in folder.samples}, defaultdict(set)
    for sample in annotated.samples:
        if sample.label:
            labels[folder_of.get(file_of(sample.path))].add(sample.label)
    return has_real_classes(folder) and len(labels) > 1 and all(len(each) == 1 for each in labels.values())


def with_annotations(folder: Dataset) -> Dataset:
    """Return the dataset of a folder's annotations, unless a table, a chosen depth or its sub-folders give labels."""
    root, files = folder.root, list(walk(folder.root, _SUFFIXES))
    dataset, read = folder, list[Path]()
    reason = f"{_FORMATS} Give one of those as DATA."
    if files and folder.kind in (FOLDER, "a folder"):
        try:
            if (found := _read(root, list(walk(root)), files)) and not _only_repeats(found[0], folder):
                dataset, read = found
        except KSPDError as error:
            if not has_real_classes(folder):
                raise
            reason = str(error)
    if unread := [file.relative_to(root) for file in sorted({*files} - {*read}) if _may_annotate(file, root)]:
        note = f"Did not read {some(unread, 3)}, which may hold annotations. {reason}"
        return replace(dataset, notes=[*dataset.notes, note])
    return dataset


def is_annotation(file: Path) -> bool:
    if NAMES.fullmatch(file.name):
        return not _names_images("".join(lines_of(file)[:1]))
    return file.suffix.lower() in EXTENSIONS


def _set_around(file: Path) -> Path:
    """Return the folder of the whole set, if the file lies in one that is only for its annotations."""
    for folder in file.parents[:2]:
        is_plainly_so = folder == file.parent and folder.name.lower() == "annotations"
        if is_plainly_so or (re.search("annot|label", folder.name.lower()) and not any(walk(folder))):
            return folder.parent
    return file.parent


def read_annotation(file: Path) -> Dataset:
    """Read COCO's file, YOLO's list of classes, or any one of Pascal VOC's files, which stands for them all."""
    root = _set_around(file)
    companions = {".json": (), ".xml": (".xml", ".txt")}.get(file.suffix.lower(), (".txt",))
    files = [other for other in walk(root, companions) if other != file and not NAMES.fullmatch(other.name)]
    if not (found := _read(root, list(walk(root)), [file, *files])):
        raise KSPDError(f"{file} is in no known format, or its images or their text files are not near it. {_FORMATS}")
    dataset = replace(found[0], root=file)
    if file.suffix.lower() != ".json":
        return dataset
    return replace(dataset, samples=[sample for sample in dataset.samples if sample.label])  # Others may list the rest.
