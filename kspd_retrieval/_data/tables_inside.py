"""Labels a folder's images from the tables inside it, as in downloads from Kaggle and the like."""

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

# A .txt file beside photographs is more often a note or a box than a list of images, so only
# those with these names are tried.
_TEXT_LISTS = {f"{name}.txt" for name in (*SPLITS, *ROLES_IN_SEARCH, "labels")}
# Hidden files and Excel's lock files are skipped, and so are Kaggle's sample submissions, whose labels are made up.
_SKIPPED = re.compile(r"^\.|^~\$|^sample|submission", re.IGNORECASE)


def is_named_as_table(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix not in tables.EXTENSIONS or _SKIPPED.search(file.name):
        return False
    return suffix != ".txt" or file.name.lower() in _TEXT_LISTS


def _is_table(file: Path) -> bool:
    return is_named_as_table(file) and file.is_file()


def _tables_in(root: Path) -> list[Path]:
    """Return the tables in `root` itself, and then those in the folders of its splits."""
    entries = sorted(root.iterdir())
    files = list(filter(_is_table, entries))
    for entry in entries:
        if entry.name.lower() in SPLITS and entry.is_dir():
            files += filter(_is_table, sorted(entry.iterdir()))
    return files


def _with_split_from(sample: Sample, *sources: Sample | None) -> Sample:
    """If the sample has no split, give it the split and the role of the first source with one."""
    for source in (sample, *sources):
        if source and source.split:
            return replace(sample, split=source.split, role=source.role)
    return sample


def _agree(first: Sample, second: Sample) -> bool:
    """Return whether two rows for one image have the same label, and no conflicting splits."""
    if first.label != second.label:
        return False
    if first.split is None or second.split is None:
        return True
    return first.split == second.split and first.role == second.role


def _split_in_name(table: Path, among: list[Dataset]) -> Sample | None:
    """Return a placeholder sample with the split and the role in a name such as `train.csv`."""
    part = part_in(table.stem, [each.root.stem for each in among])
    if part is None:
        return None
    if part in ROLES_IN_SEARCH:
        return Sample(table, split="test", role=ROLES_IN_SEARCH[part])
    return Sample(table, split=SPLITS[part])


def _joined(folder: Dataset, found: list[Dataset]) -> Dataset:
    """Join the tables' samples. The folder's images that no table lists follow, with no label."""
    in_folder = {sample.path: sample for sample in folder.samples}
    listed: dict[Path, Sample] = {}
    first_table_of: dict[Path, Path] = {}
    for table in found:
        # The name of a table counts as a split only if there are several tables.
        from_name = _split_in_name(table.root, found) if len(found) > 1 else None
        for sample in table.samples:
            file = file_of(sample.path)
            sample = _with_split_from(sample, from_name, in_folder.get(file))
            first_table = first_table_of.setdefault(file, table.root)
            earlier = listed.get(sample.path)
            if first_table != table.root and not (earlier and _agree(earlier, sample)):
                raise KSPDError(f"{first_table} and {table.root} differ on {file.name}. Give one of them as DATA.")
            listed[sample.path] = _with_split_from(earlier, sample) if earlier else sample

    listed_files = set(map(file_of, listed))
    unlisted = [sample for sample in folder.samples if sample.path not in listed_files]
    samples = [*listed.values(), *(replace(sample, label=None) for sample in unlisted)]
    notes: list[str] = []
    for table in found:
        notes += table.notes
    if len({sample.split is None for sample in listed.values()}) > 1:
        notes.append(f"Only some of the labelled images in {folder.root} have a split. The others count as train.")
    names = some([table.root.relative_to(folder.root).as_posix() for table in found], 3)
    return replace(
        found[0],
        root=folder.root,
        samples=samples,
        classes=classes_of(samples),
        kind=f"a folder with labels in {names}",
        notes=notes,
    )


def _read_tables(files: list[Path], columns: Mapping[str, str]) -> tuple[list[Dataset], list[str]]:
    """Return the tables that label existing images, and the reasons why the others do not."""
    found = []
    problems = []
    for file in files:
        try:
            table = tables.read_table(file, columns)
        except tables.UnclearError:
            raise
        except KSPDError as error:
            problems.append(str(error))
            continue
        if not table.classes:
            problems += table.notes
        elif any(file_of(sample.path).is_file() for sample in table.samples):
            found.append(table)
        else:
            problems.append(f"None of the files that {file} lists was found.")
    return found, problems


def with_tables_inside(folder: Dataset, columns: Mapping[str, str]) -> Dataset:
    """Return the dataset of a folder, with labels from the tables that lie inside it, if any.

    Sub-folders that are plainly classes take precedence, unless the user has chosen `columns`.
    """
    files = _tables_in(folder.root)
    if not files:
        if columns:
            raise KSPDError(f"{folder.root} contains no table, so it has no columns to choose. Give the table as DATA.")
        return folder
    if has_real_classes(folder) and not columns:
        names = some([file.name for file in files], 3)
        note = f"The labels are the sub-folders. To use {names}, give it as DATA."
        return replace(folder, notes=[*folder.notes, note])

    found, problems = _read_tables(files, columns)
    if columns and not found:
        if problems:
            raise KSPDError(problems[0])
        raise KSPDError(f"No table in {folder.root} has labels for its images.")
    dataset = folder
    if found:
        try:
            dataset = _joined(folder, found)
        except KSPDError as error:  # The images can still be searched without labels.
            problems = [str(error)]
    notes = [f"Skipped a table. {problem}" for problem in problems]
    return replace(dataset, notes=[*dataset.notes, *notes])
