"""Recognises labels and ids that a spreadsheet, pandas or R has changed. An apostrophe in front vouches for one."""

import re
from collections.abc import Callable, Collection, Sequence

from ..._errors import KSPDError
from .cells import UnclearError

_MISSING = ("NA", "NaN", "nan")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_ROUNDED = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")
_FLOAT = re.compile(r"-?\d+[.,]0")
_DATE = re.compile(
    rf"\d\d?(-|\. ){_MONTH}(-\d\d)?|{_MONTH}-\d\d|\d{{4}}-\d\d-\d\d( 00:00:00)?|\d\d?/\d\d?/(\d\d){{1,2}}"
)
# The two bytes of an accented letter, or the start of a quotation mark, as Windows and then macOS misread them.
_MISREAD = re.compile("(?!').*(Ã[\xa0-\xbfŸ„–œ‰…˜‡]|â€|√[©®†º§∂ü°≥≠±∫ßÑ]).*")
_AS_TEXT = "Export the table again with that column as text"
_CAUSES = {
    _ROUNDED: f"A spreadsheet or R has rounded a long number, so different ones may now be equal. {_AS_TEXT}",
    _FLOAT: "pandas writes whole numbers so when a cell of their column is empty. Read the column with dtype=str",
    _DATE: f"A spreadsheet has taken it for a date. {_AS_TEXT}",
    re.compile(r"#(N/[AD]|NV|[¡¿]?[A-ZÀ-Ü/0]+[!?])"): "A spreadsheet's formula has failed. Mend that cell",
    re.compile("<NA>"): "pandas writes that for an empty cell. Leave the cell empty",
    _MISREAD: "A program has opened UTF-8 in another encoding. Import the original as UTF-8",
    re.compile(r'\[?\{".*|(\d+,){4}\d+'): "That is an annotation with its box. Export the set as COCO, YOLO or VOC",
}
_SUSPECT = re.compile("|".join([*map(re.escape, _MISSING), *(pattern.pattern for pattern in _CAUSES)]))


def vouched_for(label: str) -> str:
    """Return the cell that `undamaged_labels` reads as this label."""
    return f"'{label}" if _SUSPECT.fullmatch(label.lstrip("'")) else label


def _as_typed(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _SUSPECT.fullmatch(cell.lstrip("'")) else cell


def undamaged_labels(cells: Sequence[str], place: Callable[[int], str], notes: list[str]) -> list[str]:
    """Return a column's labels. Raise if a tool has changed one, and note those that it may have."""
    distinct = dict.fromkeys(cell for cell in cells if cell and cell not in _MISSING)
    innocent = set()
    if any(re.fullmatch(r"\d+[.,]\d*[1-9]", cell) for cell in distinct):  # Beside 1.5, a 1.0 is meant.
        innocent.add(_FLOAT)
    if all(map(_DATE.fullmatch, distinct)) and not any(re.search(_MONTH, cell) for cell in distinct):
        innocent.add(_DATE)
    for cell in filter(_SUSPECT.fullmatch, distinct):
        for pattern, cause in _CAUSES.items():
            if pattern not in innocent and pattern.fullmatch(cell):
                where = f"{place(cells.index(cell))} has the label {cell[:80]!r}"
                raise UnclearError(f"{where}. {cause}. If the label is really so, put an apostrophe before it.")
    if missing := [row for row, cell in enumerate(cells) if cell in _MISSING]:
        notes.append(
            f"{place(missing[0])} has the label {cells[missing[0]]}, which R or pandas writes for an "
            f"empty cell. Its {len(missing):,} rows count as a class. Empty them, or put an apostrophe before it."
        )
    numbers: dict[str, str] = {}
    for cell in filter(str.isdecimal, distinct):
        if (twin := numbers.setdefault(cell.lstrip("0"), cell)) != cell:
            notes.append(f"{twin} and {cell} count as two classes. A spreadsheet may have dropped leading zeros.")
            break
    return list(map(_as_typed, cells))


def require_unrounded_ids(cells: Sequence[str], place: Callable[[int], str]) -> None:
    for row, cell in enumerate(cells):
        if _ROUNDED.fullmatch(cell):
            raise UnclearError(f"{place(row)} has the id {cell!r}. {_CAUSES[_ROUNDED]}.")


def is_number(label: str) -> bool:
    return label.removesuffix(".0").isdecimal()


def require_no_twins(labels: Collection[str], classes: Collection[str]) -> None:
    """Raise if a new label is the number of one of an index's classes, written in another way."""

    def value(label: str) -> str:
        return label.removesuffix(".0").lstrip("0")

    unused = {value(label): label for label in classes if is_number(label) and label not in labels}
    for label in labels:
        if label not in classes and is_number(label) and (twin := unused.get(value(label))):
            raise KSPDError(
                f"DATA has the label {label!r}, and the index has the class {twin!r}. A spreadsheet or pandas changes "
                f"numbers so. Nothing was changed. {_AS_TEXT}, or use `kspd index rename` first."
            )
