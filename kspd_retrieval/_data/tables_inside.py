"""A folder whose labels are in a table that lies inside it, as Hugging Face, Kaggle and Roboflow have them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from .._console import some
from .._errors import KSPDError
from .._files import file_of
from . import tables
from .doubts import has_real_classes
from .sample import SPLITS, Dataset, Sample, classes_of

# A text file beside photographs is more often a note or a box than a list, so only these are tried.
_LISTS = {f"{name}.txt" for name in (*SPLITS, "labels")}


def _tables_in(root: Path) -> list[Path]:
    folders = [root, *(path for path in sorted(root.iterdir()) if path.name.lower() in SPLITS and path.is_dir())]
    files = (file for folder in folders for file in sorted(folder.iterdir()))
    return [
        file
        for file in files
        if file.suffix.lower() in tables.EXTENSIONS and (file.suffix.lower() != ".txt" or file.name.lower() in _LISTS)
        if not file.name.startswith(".") and "submission" not in file.name.lower() and file.is_file()
    ]


def _joined(folder: Dataset, found: list[Dataset]) -> Dataset:
    """The tables' samples, and after them with no label the images that no table lists."""
    split_of = {sample.path: sample.split for sample in folder.samples}
    listed: dict[Path, tuple[Path, Sample]] = {}
    for table in found:
        named_split = SPLITS.get(table.root.stem.lower().partition("_")[0]) if len(found) > 1 else None
        for sample in table.samples:
            split = sample.split or named_split or split_of.get(file_of(sample.path))
            other, earlier = listed.setdefault(sample.path, (table.root, replace(sample, split=split)))
            if earlier.label != sample.label:
                raise KSPDError(f"{other} and {table.root} label {sample.path.name} differently. Give one as DATA.")
    files = set(map(file_of, listed))
    samples = [sample for _, sample in listed.values()]
    samples += [replace(sample, label=None) for sample in folder.samples if sample.path not in files]
    names = some([table.root.relative_to(folder.root).as_posix() for table in found], 3)
    kind, notes = f"a folder with labels in {names}", [note for table in found for note in table.notes]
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
            problems += table.notes
    if columns and not found:
        raise KSPDError(problems[0] if problems else f"No table in {folder.root} has labels for its images.")
    try:
        dataset = _joined(folder, found) if found else folder
    except KSPDError as error:  # The images can still be searched without labels.
        dataset, problems = folder, [str(error)]
    return replace(dataset, notes=[*dataset.notes, *(f"Passed over a table. {problem}" for problem in problems)])
