"""Writes tables that a spreadsheet opens safely, and that `read_cells` reads back unchanged."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..._files import atomically

# A spreadsheet would run these as formulas. An apostrophe in front makes them text.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?\Z)'*[=+\-@]")


def escaped(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


def write_table(file: Path, names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """None becomes an empty cell. Without the byte-order mark, Excel would not take the file for UTF-8."""
    with (
        atomically(file) as partial,
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream,
    ):
        writer = csv.writer(stream, quoting=csv.QUOTE_ALL)  # Some spreadsheets also split at a bare semicolon.
        writer.writerow(map(escaped, names))
        writer.writerows([escaped("" if cell is None else str(cell)) for cell in row] for row in rows)
