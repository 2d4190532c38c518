"""Reads the sheets of an Excel workbook as text."""

import csv
import functools
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from ..._errors import KSPDError

_MAX_BYTES, _MAX_CELLS = 2**29, 2**26
_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>/]*>')
_EXACT_BELOW = 10**15  # Excel keeps 15 digits.


def _as_text(value: object) -> str:
    value = getattr(value, "value", value)  # A failed formula is shown as its error.
    if isinstance(value, float | int) and abs(value) >= _EXACT_BELOW:
        return f"{value:.14E}"
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _require_small(file: Path) -> None:
    """A sheet is loaded as a full rectangle, and the loader aborts the process if that does not fit."""
    with zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")) > _MAX_BYTES:
            raise KSPDError(f'{file} unpacks to over {_MAX_BYTES // 2**20} MB. Save the table as "CSV UTF-8".')
        for name in filter(re.compile(r"worksheets/.*\.xml$").search, archive.namelist()):
            letters, rows = set(), 0
            for cell in _FILLED_CELL.finditer(archive.read(name)):
                letters.add(cell[1])
                rows = max(rows, int(cell[2]))
            columns = [functools.reduce(lambda number, code: 26 * number + code - 64, each, 0) for each in letters]
            if rows * max(columns, default=0) > _MAX_CELLS:
                raise KSPDError(f"A sheet of {file} spans over {_MAX_CELLS:,} cells. Delete those outside the table.")


def sheets_of(file: Path) -> dict[str, list[str]]:
    """Return the lines of each visible sheet, with tabs between the cells."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    try:
        _require_small(file)
        with CalamineWorkbook.from_path(file) as book:
            for name in (sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible):
                sheet, text = book.get_sheet_by_name(name, load_merged_cells=True), io.StringIO(newline="")
                rows: list[Any] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                for (top, left), (bottom, _) in sheet.merged_cell_ranges:  # Its value is shown beside all its rows.
                    for row in (row for row in rows[top + 1 : bottom + 1] if left < len(row)):
                        row[left] = rows[top][left]
                csv.writer(text, delimiter="\t").writerows(map(_as_text, row) for row in rows)
                text.seek(0)
                sheets[name] = text.readlines()
    except (CalamineError, zipfile.BadZipFile, zlib.error) as error:
        raise KSPDError(f"{file} is damaged, locked or no .xlsx workbook ({error}). Save it again as one.") from None
    return sheets
