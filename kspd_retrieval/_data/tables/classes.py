"""Reads and writes a table with one row for each class."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..._errors import KSPDError, RequestError
from ..sample import ClassTable, as_label, as_text, require_printable
from . import names as usual_names
from .cells import EXTENSIONS, read_cells
from .damage import undamaged_labels
from .roles import column_named
from .writing import write_table

FORMER = "former_labels"


def _former_labels(cell: str, place: str) -> list[str]:
    try:
        labels = json.loads(cell or "[]")
    except (ValueError, RecursionError):
        labels = None
    if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
        raise KSPDError(f'{place}: {FORMER} takes a list such as ["old name"], not {cell[:80]!r}.')
    return list(filter(None, map(as_label, labels)))


def read_classes(file: Path, chosen: str | None = None, is_exported: bool = False) -> ClassTable:
    """`chosen` names the labels' column, if it has no usual name. An export's labels are taken as they are."""
    if not file.is_file() or file.suffix.lower() not in EXTENSIONS:
        raise KSPDError(f"{file} is not a table. Give a .csv or .xlsx file with one row for each class.")
    cells = read_cells(file, [chosen or ""], of_images=False)
    found = [column_named(cells, chosen)] if chosen else usual_names.in_first_group(cells.names, usual_names.LABEL)
    if len(found) != 1:
        raise KSPDError(f"{file} has no single column for the labels. Name it with --column label=NAME.")
    if any(name.lower() == "label" for name in cells.names if name != found[0]):
        raise KSPDError(f"The labels of {file} are in {found[0]!r}, so give its column `label` another name.")

    labels = cells.column(found[0])
    labels = labels if is_exported else undamaged_labels(labels, cells.place, [])
    columns: dict[str, Mapping[str, str]] = {}
    former: dict[str, str] = {}
    for number, row in enumerate(cells.rows):
        place, values = cells.place(number), dict(zip(map(as_text, cells.names), map(as_text, row), strict=True))
        for name, value in values.items():
            require_printable(f"{place}: the cell", name + value)
        del values[as_text(found[0])]
        if not (label := as_label(labels[number])):
            raise RequestError(f"{place} has no label. Fill it in, or delete the row.")
        former |= dict.fromkeys(_former_labels(values.pop(FORMER, ""), place), label)
        if columns.setdefault(label, values) != values:
            raise RequestError(f"{place} lists {label!r} again, with other values. Keep one of the rows.")
    return ClassTable(columns, former)


def write_classes(file: Path, table: ClassTable) -> None:
    names = list({name: None for columns in table.columns.values() for name in columns})
    former, header = table.former_labels(), ["label", *names]
    rows = [[label, *map(columns.get, names)] for label, columns in sorted(table.columns.items())]
    if former:
        header.append(FORMER)
        for row in rows:
            row.append(json.dumps(former[row[0]], ensure_ascii=False) if row[0] in former else None)
    write_table(file, header, rows)
