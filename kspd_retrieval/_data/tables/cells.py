"""From a table's file to its column names and its rows of text."""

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
from . import names as usual

MAX_ROWS = 20_000_000
EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl")
OWN_NAMES = ("path", "label", "split", "id")
_HEADER_WITHIN = 20
_SPACES = " "
_SUFFIX = rf"(?i:{'|'.join(map(re.escape, sorted(IMAGE_EXTENSIONS)))})"
_ENDS_A_NAME = re.compile(rf"{_SUFFIX}(?=$|[\s,;\"])")


@dataclass(frozen=True)
class Cells:
    """Each row has a cell for each of the `names`. With no header, the columns are named "1", "2" and so on."""

    file: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    has_header: bool = True

    def column(self, name: str) -> Iterator[str]:
        position = self.names.index(name)
        return (row[position] for row in self.rows)

    def place(self, row: int) -> str:
        return f"{self.file}, line {self.lines[row]}"


class _Header(NamedTuple):
    last_line: int
    delimiter: str
    names: list[str]


def names_an_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_EXTENSIONS


def _as_name(cell: str) -> str:
    return cell.lower() if cell.lower() in OWN_NAMES else cell


def _split_at_spaces(line: str) -> list[str]:
    """A path that begins the line may have spaces of its own."""
    words = line.split()
    if not words or names_an_image(words[-1]) or not (end := _ENDS_A_NAME.search(line)):
        return words
    return [line[: end.end()].strip(), *line[end.end() :].split()]


def _split(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its last line."""
    if delimiter == _SPACES:
        return enumerate(map(_split_at_spaces, lines), 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((reader.line_num, [cell.strip() for cell in row]) for row in reader)


def _find_header(lines: list[str], named: set[str]) -> _Header | None:
    """The header is the one row whose content is known, so it settles the delimiter without a guess."""
    found = []
    first_row = next((number for number, line in enumerate(lines) if _ENDS_A_NAME.search(line)), len(lines))
    for start, delimiter in itertools.product(range(len(lines)), ",;\t" + _SPACES):
        count, cells = next(_split(lines[start:], delimiter))
        names = list(map(_as_name, cells))
        paths = usual.among(names, " ".join(usual.PATH)) + [name for name in names if name in named]
        if "path" in names or (paths and start < first_row):
            while not names[-1]:
                names.pop()
            known = len(set(names) & {*OWN_NAMES, *named, *paths, *usual.among(names, " ".join(usual.LABEL))})
            rank = delimiter != _SPACES, "path" in names, known
            found.append((rank, _Header(start + count, delimiter, names)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _first_row_as_header(lines: list[str]) -> _Header | None:
    """For a list that has none. The delimiter is what stands between an image's name and the rest."""
    line = next((line.strip() for line in lines if line.strip()), "")
    for delimiter in "\t,;" + _SPACES:
        _, cells = next(_split([line], delimiter))
        if any(map(names_an_image, cells)) and (len(cells) > 1 or delimiter == _SPACES):
            if names_an_image(line) and delimiter == _SPACES:  # Bare paths, which may have spaces.
                delimiter, cells = "\t", [line]
            return _Header(0, delimiter, [str(number) for number in range(1, len(cells) + 1)])
    return None


def _require_sound(cells: list[str], header: _Header, place: str) -> None:
    if any(cells[len(header.names) :]):
        remedy = f"Name the column, or quote a cell with {header.delimiter!r}."
        if header.delimiter == _SPACES:
            remedy = "Separate the cells by commas, so that they may hold spaces."
        raise KSPDError(f"{place} has more cells than the header. {remedy}")
    for name, cell in zip(header.names, cells, strict=False):
        _, _, later_lines = cell.replace("\r", "\n").partition("\n")
        is_row = (line.count(header.delimiter) >= max(1, len(header.names) - 1) for line in later_lines.splitlines())
        if any(is_row) and (name in OWN_NAMES or _ENDS_A_NAME.search(later_lines)):
            raise KSPDError(f"{place} ends a cell that holds whole rows. Look for a stray quotation mark above it.")


def _read_delimited(table: Path, lines: Iterator[str], named: set[str]) -> Cells:
    first = list(itertools.islice(lines, _HEADER_WITHIN))
    if (header := _find_header(first, named) or _first_row_as_header(first)) is None:
        raise KSPDError(
            f"{table} has no header with a column for the images in its first {_HEADER_WITHIN} lines. "
            "Start it with the line `path,label`, or name the column with --column path=NAME."
        )
    names = header.names
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise KSPDError(f"{table} has two columns named {twice[0]!r}. Rename or delete one.")
    kept = [position for position, name in enumerate(names) if name]
    cells = Cells(table, [names[position] for position in kept], [], [], has_header=header.last_line > 0)
    repeated_header = [name.lower() for name in cells.names]  # In tables that were joined.
    for number, row in _split(itertools.chain(first[header.last_line :], lines), header.delimiter, strict=True):
        _require_sound(row, header, f"{table}, line {header.last_line + number}")
        row = [row[position] if position < len(row) else "" for position in kept]
        if any(row) and not (cells.has_header and [cell.lower() for cell in row] == repeated_header):
            cells.rows.append(row)
            cells.lines.append(header.last_line + number)
    return cells


def _as_cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _read_json_lines(table: Path, lines: Iterator[str]) -> Cells:
    records = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records[number] = {_as_name(name): _as_cell(value) for name, value in json.loads(line).items()}
        except (ValueError, AttributeError):
            example = '{"file_name": "a.jpg", "label": "wren"}'
            raise KSPDError(f"{table}, line {number} is not a JSON object. Each line is one, as {example}.") from None
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    return Cells(table, names, [[record.get(name, "") for name in names] for record in records.values()], list(records))


def _refuse_if_too_long(table: Path) -> None:
    with table.open("rb") as stream:
        lines = itertools.accumulate(block.count(b"\n") for block in iter(lambda: stream.read(2**22), b""))
        if any(count > MAX_ROWS + _HEADER_WITHIN for count in lines):
            raise KSPDError(f"{table} has over {MAX_ROWS:,} rows. Split it, and add the parts one at a time.")


def read_cells(table: Path, named: Iterable[str]) -> Cells:
    """`named` are the columns that the user has named, by which the header can be known too."""
    _refuse_if_too_long(table)
    try:
        with table.open(encoding="utf-8", newline="") as stream:
            lines = (line.removeprefix("\ufeff") for line in stream)  # Joined tables have a byte-order mark each.
            if table.suffix.lower() == ".jsonl":
                return _read_json_lines(table, lines)
            return _read_delimited(table, lines, {_as_name(name) for name in named if name and not name.isdigit()})
    except UnicodeDecodeError:
        raise KSPDError(f'{table} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except csv.Error as error:
        raise KSPDError(f"{table} is not a sound table: {error}. Look for a stray quotation mark.") from None
