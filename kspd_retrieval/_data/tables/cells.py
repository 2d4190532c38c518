"""Parses a table's file into column names and rows of text."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..._errors import KSPDError
from ..images import EXTENSIONS as IMAGE_EXTENSIONS
from .names import LABEL, OWN, PATH, in_any_group
from .workbook import sheets_of
from .writing import unescaped

MAX_ROWS = 20_000_000
MAX_CELL = 131_072  # In characters. The module csv has the same limit.
MAX_LINE = 2**24
EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl", ".xlsx")
_HEADER_WITHIN = 20  # The header is looked for in this many lines, since a title may precede it.
_SPACES = " "  # As a delimiter, this stands for any run of white space.
_END_OF_IMAGE_NAME = re.compile(rf"(?i:{'|'.join(map(re.escape, sorted(IMAGE_EXTENSIONS)))})(?=$|[\s,;\"])")
_QUOTED_NAMES = re.compile(r'"[^"]*"([,;\t]"[^"]*")+')
_BARE_NA = re.compile(r'("[^"]*")|(?<![^,;\t])NA(?![^,;\t\r\n])')


class UnclearError(KSPDError):
    """A table that is plainly meant for these images needs the user's word. It is never merely skipped."""


@dataclass(frozen=True)
class Cells:
    """A table as text. With no header, its columns' `names` are "1", "2" and so on. `lines` numbers the `rows`."""

    file: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    has_header: bool = True

    def column(self, name: str) -> list[str]:
        position = self.names.index(name)
        return [row[position] for row in self.rows]

    def place(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"


class _Header(NamedTuple):
    last_line: int  # Counted from 1. It is 0 for a table with no header.
    delimiter: str
    names: list[str]


def names_an_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_EXTENSIONS


def _as_name(cell: str) -> str:
    return cell.lower() if cell.lower() in OWN else cell


def _split_at_spaces(line: str) -> list[str]:
    """Split a line into words, but keep together an image's path that begins it and has spaces."""
    if line.startswith('"'):  # As R's write.table does.
        return next(csv.reader([line.strip()], delimiter=" ", skipinitialspace=True))
    words, suffix = line.split(), _END_OF_IMAGE_NAME.search(line)
    if not suffix or names_an_image(words[-1]):
        return words
    return [line[: suffix.end()].strip(), *line[suffix.end() :].split()]


def _split(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's last line, and its cells. A quoted cell may span lines."""
    if delimiter == _SPACES:
        return enumerate(map(_split_at_spaces, lines), 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((reader.line_num, [unescaped(cell.strip()) for cell in row]) for row in reader)


def _find_header(lines: list[str], chosen: list[str], of_images: bool) -> _Header | None:
    """Return the line and the delimiter that give the most known names, among them that of the paths or labels."""
    first_data = next((n for n, line in enumerate(lines) if _END_OF_IMAGE_NAME.search(line)), len(lines))
    needed = [*(PATH if of_images else () if chosen else LABEL), *("".join(name.split()) for name in chosen)]
    candidates = []
    for start, delimiter in itertools.product(range(len(lines)), ",;\t" + _SPACES):
        line_count, names = next(_split(lines[start:], delimiter))
        names = list(map(_as_name, names)) if of_images else names
        # Among the data, a word such as `image` is more likely a label than a column's name.
        heads_images = start + 1 == first_data < len(lines) and delimiter != _SPACES and names[1:]
        is_named = in_any_group(names, [*needed, *LABEL] if of_images and heads_images else needed)
        if ("path" in names and not any(map(names_an_image, names))) or (start < first_data and is_named):
            merit = delimiter != _SPACES, "path" in names, len(set(in_any_group(names, [*needed, *OWN, *LABEL])))
            candidates.append((merit, _Header(start + line_count, delimiter, names)))
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1]
    return _numbered_header(next(filter(None, map(str.strip, lines)), "")) if of_images else None


def _numbered_header(first_row: str) -> _Header | None:
    """Make up a header. The delimiter is the one that separates an image's name from the rest of the row."""
    for delimiter in "\t,;" + _SPACES:
        _, cells = next(_split([first_row], delimiter))
        if delimiter == _SPACES and names_an_image(first_row):
            return _Header(0, "\t", ["1"])  # Each line is one path, which may contain spaces.
        if len(cells) > 1 and any(map(names_an_image, cells)):
            return _Header(0, delimiter, [str(number) for number in range(1, len(cells) + 1)])
    return None


def _require_well_formed(cells: list[str], names: list[str], delimiter: str, place: str) -> None:
    if any(cells[len(names) :]):
        remedy = f"Name the extra column, or quote any cell that contains {delimiter!r}."
        remedy = "Separate the cells by commas, so that they may contain spaces." if delimiter == _SPACES else remedy
        raise KSPDError(f"{place} has more cells than the header. {remedy}")
    for name, cell in zip(names, cells, strict=False):
        later = cell.splitlines()[1:]
        has_rows = any(line.count(delimiter) >= max(1, len(names) - 1) for line in later)
        # Free text, such as a caption, may rightly have several lines with commas in them.
        if has_rows and (name in OWN or any(map(_END_OF_IMAGE_NAME.search, later))):
            raise KSPDError(f"{place} ends a cell that holds whole rows. Look for a stray quotation mark above it.")


def _read_delimited(table: Path, lines: Iterator[str], chosen: list[str], of_images: bool) -> Cells:
    first_lines = list(itertools.islice(lines, _HEADER_WITHIN))
    if not (header := _find_header(first_lines, chosen, of_images)):
        role, example = ("path", "path,label") if of_images else ("label", "label,price")
        raise KSPDError(
            f"{table} has no header with a column for the {'images' if of_images else 'labels'} in its first "
            f"{_HEADER_WITHIN} lines. Start it with the line `{example}`, or name the column with --column {role}=NAME."
        )
    positions = [position for position, name in enumerate(header.names) if name]  # A column with no name is dropped.
    names = [header.names[position] for position in positions]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise KSPDError(f"{table} has two columns named {repeated[0]!r}. Rename or delete one.")

    cells, lowercase = Cells(table, names, [], [], header.last_line > 0), [name.lower() for name in names]
    body: Iterable[str] = itertools.chain(first_lines[header.last_line :], lines)
    if header.last_line and _QUOTED_NAMES.fullmatch(first_lines[header.last_line - 1].strip()):
        body = (_BARE_NA.sub(lambda found: found[1] or "", line) for line in body)  # R quotes the text "NA".
    for line_in_body, row in _split(body, header.delimiter, strict=True):
        line = header.last_line + line_in_body
        _require_well_formed(row, header.names[: positions[-1] + 1], header.delimiter, f"{table}, line {line}")
        row = [row[position] if position < len(row) else "" for position in positions]
        if any(row) and [cell.lower() for cell in row] != lowercase:  # Concatenated tables repeat the header.
            cells.rows.append(row)
            cells.lines.append(line)
    return cells


def _as_cell(value: object) -> str:
    """Return a JSON value as text. A list of one value stands for that value."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _read_json_lines(table: Path, lines: Iterator[str]) -> Cells:
    records = {}
    for number, line in enumerate(lines, 1):
        place = f"{table}, line {number}"
        try:
            if line.strip():
                records[number] = {_as_name(name): _as_cell(value) for name, value in json.loads(line).items()}
        except RecursionError:
            raise KSPDError(f"{place} is nested too deeply. Give each column a plain value.") from None
        except (ValueError, AttributeError):
            example = '{"file_name": "a.jpg", "label": "wren"}'
            raise KSPDError(f"{place} is not a JSON object. Each line must be one, such as {example}.") from None
        if any(len(text) > MAX_CELL for field in records.get(number, {}).items() for text in field):
            raise KSPDError(f"{place} has a value of over {MAX_CELL:,} characters. Shorten it.")
    names = list(dict.fromkeys(itertools.chain.from_iterable(records.values())))
    return Cells(table, names, [[record.get(name, "") for name in names] for record in records.values()], [*records])


def _lines_of(table: Path) -> Iterator[str]:
    with table.open("rb") as raw:  # Counting the lines without parsing them refuses a huge table quickly.
        counts = itertools.accumulate(block.count(b"\n") for block in iter(lambda: raw.read(2**22), b""))
        if any(count > MAX_ROWS + _HEADER_WITHIN for count in counts):
            raise KSPDError(f"{table} has over {MAX_ROWS:,} rows. Split it, and add the parts one at a time.")
    with table.open(encoding="utf-8", newline="") as stream:
        while line := stream.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise KSPDError(f"{table} has a line of over {MAX_LINE:,} characters. Give each image its own line.")
            yield line.removeprefix("\ufeff")  # Concatenated tables have a byte-order mark each.


def _sheet_of(table: Path, chosen: list[str], of_images: bool) -> Iterator[str]:
    sheets = sheets_of(table)
    names = [name for name, lines in sheets.items() if _find_header(lines[:_HEADER_WITHIN], chosen, of_images)]
    if of_images:  # Notes and lists of classes name no files.
        names = [n for n in names if any(map(_END_OF_IMAGE_NAME.search, sheets[n][: 2 * _HEADER_WITHIN]))] or names
    if len(names) > 1:
        raise UnclearError(f"{table} has a table in both the sheets {names[0]!r} and {names[1]!r}. Hide all but one.")
    return iter(sheets[names[0]] if names else ())


def read_cells(table: Path, chosen: Iterable[str], of_images: bool = True) -> Cells:
    """Parse a table. The column names that the user has `chosen` help to find its header."""
    names, suffix = [name for name in chosen if name and not name.isdigit()], table.suffix.lower()
    try:
        lines = _sheet_of(table, names, of_images) if suffix == ".xlsx" else _lines_of(table)
        return _read_json_lines(table, lines) if suffix == ".jsonl" else _read_delimited(table, lines, names, of_images)
    except UnicodeDecodeError:
        raise KSPDError(f'{table} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except csv.Error as error:
        raise KSPDError(f"{table} cannot be parsed as a table: {error}. Look for a stray quotation mark.") from None
