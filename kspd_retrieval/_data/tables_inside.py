"""A folder whose labels are in a table that lies inside it, as Hugging Face, Kaggle and Roboflow have them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from .._console import some
from .._errors import KSPDError
from .._files import file_of
from . import tables
from .doubts import has_real_classes
from .sample import ROLES_IN_SEARCH, SPLITS, Dataset, Sample, classes_of, part_in

# A text file beside photographs is more often a note or a box than a list, so only these are tried.
_LISTS = {f"{name}.txt" for name in (*SPLITS, *ROLES_IN_SEARCH, "labels")}
_PASSED_OVER = re.compile(r"^\.|^sample|submission", re.IGNORECASE)  # Kaggle's examples have made-up answers.


def _tables_in(root: Path) -> list[Path]:
    folders = [root, *(path for path in sorted(root.iterdir()) if path.name.lower() in SPLITS and path.is_dir())]
    files = (file for folder in folders for file in sorted(folder.iterdir()))
    return [
        file
        for file in files
        if file.suffix.lower() in tables.EXTENSIONS and (file.suffix.lower() != ".txt" or file.name.lower() in _LISTS)
        if not _PASSED_OVER.search(file.name) and file.is_file()
    ]


def _placed(sample: Sample, *sources: Sample | None) -> Sample:
    """With the split and the role of the first source that has a split, if it has none of its own."""
    source = next((each for each in (sample, *sources) if each and each.split), sample)
    return replace(sample, split=source.split, role=source.role)


def _agree(first: Sample, second: Sample) -> bool:
    is_placed_alike = None in (first.split, second.split) or (first.split, first.role) == (second.split, second.role)
    return first.label == second.label and is_placed_alike


def _by_name(table: Path) -> Sample | None:
    """A stand-in with the split and the role that a table's name gives its images."""
    part = part_in(table.stem) or ""
    if role := ROLES_IN_SEARCH.get(part):
        return Sample(table, split="test", role=role)
    return Sample(table, split=SPLITS[part]) if part else None


def _joined(folder: Dataset, found: list[Dataset]) -> Dataset:
    """The tables' samples, and after them with no label the images that no table lists."""
    in_folder = {sample.path: sample for sample in folder.samples}
    listed: dict[Path, Sample] = {}
    first_to_list: dict[Path, Path] = {}
    for table in found:
        named = _by_name(table.root) if len(found) > 1 else None
        for sample in table.samples:
            sample = _placed(sample, named, in_folder.get(file := file_of(sample.path)))
            other = first_to_list.setdefault(file, table.root)
            earlier = listed.get(sample.path)
            if other != table.root and not (earlier and _agree(earlier, sample)):
                raise KSPDError(f"{other} and {table.root} differ on {file.name}. Give one of them as DATA.")
            listed[sample.path] = _placed(earlier, sample) if earlier else sample
    files = set(map(file_of, listed))
    samples = list(listed.values())
    samples += [replace(sample, label=None) for sample in folder.samples if sample.path not in files]
    names = some([table.root.relative_to(folder.root).as_posix() for table in found], 3)
    kind, notes = f"a folder with labels in {names}", [note for table in found for note in table.notes]
    if len({sample.split is None for sample in listed.values()}) > 1:
        notes.append(f"Only some of the labelled images in {folder.root} have a split. The others count as train.")
    return replace(found[0], root=folder.root, samples=samples, classes=classes_of(samples), kind=kind, notes=notes)


def with_tables_inside(folder: Dataset, columns: Mapping[str, str]) -> Dataset:
    """Sub-folders that are plainly classes come first, unless the user has named columns."""
    files = _tables_in(folder.root)
    if columns and not files:
        raise KSPDError(f"{folder.root} holds no table, so it has no columns to choose. Give the table as DATA.")
    if has_real_classes(folder) and not columns:
        notes = [f"The labels are the sub-folders. To use {some([file.name for file in files], 3)}, give it as DATA."]
        return replace(folder, notes=[*folder.notes, *notes]) if files else folder
    found, problems = [], []
    for file in files:
        try:
            table = tables.read_table(file, columns)
        except KSPDError as error:
            problems.append(str(error))
            continue
        if table.classes and any(file_of(sample.path).is_file() for sample in table.samples):
            found.append(table)
        else:
            problems += [f"None of the files that {file} lists was found."] if table.classes else table.notes
    if columns and not found:
        raise KSPDError(problems[0] if problems else f"No table in {folder.root} has labels for its images.")
    try:
        dataset = _joined(folder, found) if found else folder
    except KSPDError as error:  # The images can still be searched without labels.
        dataset, problems = folder, [str(error)]
    return replace(dataset, notes=[*dataset.notes, *(f"Passed over a table. {problem}" for problem in problems)])
