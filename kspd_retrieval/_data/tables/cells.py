"""Parses a table's file into column names and rows of text."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from ..._errors import KSPDError
from ..images import EXTENSIONS as IMAGE_EXTENSIONS
from . import names as usual_names
from .writing import unescaped

MAX_ROWS = 20_000_000
MAX_CELL = 131_072  # In characters. The module csv has the same limit.
MAX_LINE = 2**24
EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl")
OWN_NAMES = ("path", "label", "split", "id")  # The column names that this library defines.
_HEADER_WITHIN = 20  # The header is looked for in this many lines, since a title may precede it.
_SPACES = " "  # As a delimiter, this stands for any run of white space.
_IMAGE_SUFFIX = rf"(?i:{'|'.join(map(re.escape, sorted(IMAGE_EXTENSIONS)))})"
_END_OF_IMAGE_NAME = re.compile(rf"{_IMAGE_SUFFIX}(?=$|[\s,;\"])")


@dataclass(frozen=True)
class Cells:
    """A table as text.

    Attributes:
        names: The columns' names. With no header, they are "1", "2" and so on.
        rows: The rows below the header, each with one cell for each name.
        lines: For each row, the number of its last line in the file.
    """

    file: Path
    names: list[str]
    rows: list[list[str]]
    lines: list[int]
    has_header: bool = True

    def column(self, name: str) -> Iterator[str]:
        position = self.names.index(name)
        return (row[position] for row in self.rows)

    def place(self, row: int) -> str:
        """Return the file and the line of a row, for a message."""
        return f"{self.file}, line {self.lines[row]}"


class _Header(NamedTuple):
    last_line: int  # Counted from 1. It is 0 for a table with no header.
    delimiter: str
    names: list[str]


def names_an_image(cell: str) -> bool:
    return cell[cell.rfind(".") :].lower() in IMAGE_EXTENSIONS


def _as_name(cell: str) -> str:
    return cell.lower() if cell.lower() in OWN_NAMES else cell


def _split_at_spaces(line: str) -> list[str]:
    """Split a line into words, but keep together an image's path that begins it and has spaces."""
    words = line.split()
    if not words or names_an_image(words[-1]):
        return words
    suffix = _END_OF_IMAGE_NAME.search(line)
    if not suffix:
        return words
    path = line[: suffix.end()].strip()
    return [path, *line[suffix.end() :].split()]


def _split(
    lines: Iterable[str],
    delimiter: str,
    strict: bool = False,
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of each row's last line, and its cells. A quoted cell may span lines."""
    if delimiter == _SPACES:
        return enumerate(map(_split_at_spaces, lines), 1)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((reader.line_num, [unescaped(cell.strip()) for cell in row]) for row in reader)


def _first_line_with_an_image(lines: list[str]) -> int:
    for position, line in enumerate(lines):
        if _END_OF_IMAGE_NAME.search(line):
            return position
    return len(lines)


def _find_header(lines: list[str], chosen: set[str]) -> _Header | None:
    """Try each line with each delimiter, and return the one that looks most like a header.

    The header is the only row whose content can be recognised, so it also settles the delimiter.
    """
    candidates = []
    first_data_line = _first_line_with_an_image(lines)
    for start, delimiter in itertools.product(range(len(lines)), ",;\t" + _SPACES):
        line_count, cells = next(_split(lines[start:], delimiter))
        names = list(map(_as_name, cells))
        path_names = usual_names.in_any_group(names, usual_names.PATH)
        path_names += [name for name in names if name in chosen]
        # Among the data, a word such as `image` is more likely a label than a column's name.
        is_header = "path" in names or (path_names and start < first_data_line)
        if not is_header:
            continue
        while not names[-1]:
            names.pop()
        label_names = usual_names.in_any_group(names, usual_names.LABEL)
        recognised = set(names) & {*OWN_NAMES, *path_names, *label_names}
        merit = (delimiter != _SPACES, "path" in names, len(recognised))
        candidates.append((merit, _Header(start + line_count, delimiter, names)))
    if not candidates:
        return None
    _, best = max(candidates, key=lambda candidate: candidate[0])
    return best


def _first_header(lines: list[str], chosen: set[str]) -> _Header | None:
    """Return the first line that has one of the chosen names, in any case. It is for a table that lists no images."""
    for start, delimiter in itertools.product(range(len(lines)), ",;\t"):
        line_count, names = next(_split(lines[start:], delimiter))
        if chosen.intersection(map(usual_names.plain, names)):
            return _Header(start + line_count, delimiter, names)
    return None


def _numbered_header(lines: list[str]) -> _Header | None:
    """Make up a header for a list that has none, with the columns named by number.

    The delimiter is the one that separates an image's name from the rest of the first row.
    """
    first_row = next(filter(None, map(str.strip, lines)), "")
    for delimiter in "\t,;" + _SPACES:
        _, cells = next(_split([first_row], delimiter))
        if not any(map(names_an_image, cells)):
            continue
        if delimiter == _SPACES and names_an_image(first_row):
            return _Header(0, "\t", ["1"])  # Each line is one path, which may contain spaces.
        if delimiter == _SPACES or len(cells) > 1:
            return _Header(0, delimiter, [str(number) for number in range(1, len(cells) + 1)])
    return None


def _require_well_formed(cells: list[str], header: _Header, place: str) -> None:
    """Raise if a row has too many cells, or if an unclosed quote made a cell swallow later rows."""
    if any(cells[len(header.names) :]):
        if header.delimiter == _SPACES:
            remedy = "Separate the cells by commas, so that they may contain spaces."
        else:
            remedy = f"Name the extra column, or quote any cell that contains {header.delimiter!r}."
        raise KSPDError(f"{place} has more cells than the header. {remedy}")
    delimiters_in_a_row = max(1, len(header.names) - 1)
    for name, cell in zip(header.names, cells, strict=False):
        _, _, later_lines = cell.replace("\r", "\n").partition("\n")
        counts = (line.count(header.delimiter) for line in later_lines.splitlines())
        has_rows = later_lines and any(count >= delimiters_in_a_row for count in counts)
        # Free text, such as a caption, may rightly have several lines with commas in them.
        if has_rows and (name in OWN_NAMES or _END_OF_IMAGE_NAME.search(later_lines)):
            raise KSPDError(f"{place} ends a cell that holds whole rows. Look for a stray quotation mark above it.")


def _read_delimited(table: Path, lines: Iterator[str], chosen: set[str], of_images: bool) -> Cells:
    first_lines = list(itertools.islice(lines, _HEADER_WITHIN))
    if of_images:
        header = _find_header(first_lines, chosen) or _numbered_header(first_lines)
    else:
        header = _first_header(first_lines, set(map(usual_names.plain, chosen)))
    if header is None:
        role, example = ("path", "path,label") if of_images else ("label", "label,price")
        raise KSPDError(
            f"{table} has no header with a column for the {'images' if of_images else 'labels'} in its first "
            f"{_HEADER_WITHIN} lines. Start it with the line `{example}`, or name the column with --column {role}=NAME."
        )
    names = [name for name in header.names if name]  # A column with no name is dropped.
    positions = [position for position, name in enumerate(header.names) if name]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise KSPDError(f"{table} has two columns named {repeated[0]!r}. Rename or delete one.")

    cells = Cells(table, names, rows=[], lines=[], has_header=header.last_line > 0)
    lowercase_names = [name.lower() for name in names]
    body = itertools.chain(first_lines[header.last_line :], lines)
    for line_in_body, row in _split(body, header.delimiter, strict=True):
        line = header.last_line + line_in_body
        _require_well_formed(row, header, f"{table}, line {line}")
        row = [row[position] if position < len(row) else "" for position in positions]
        # Tables that were concatenated repeat the header.
        is_header = cells.has_header and [cell.lower() for cell in row] == lowercase_names
        if any(row) and not is_header:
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
    records = []
    line_numbers = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line).items()
            records.append({_as_name(name): _as_cell(value) for name, value in fields})
        except RecursionError:
            raise KSPDError(f"{table}, line {number} is nested too deeply. Give each column a plain value.") from None
        except (ValueError, AttributeError):
            example = '{"file_name": "a.jpg", "label": "wren"}'
            raise KSPDError(
                f"{table}, line {number} is not a JSON object. Each line must be one, such as {example}."
            ) from None
        if len(line) > MAX_CELL and max(map(len, [*records[-1], *records[-1].values()]), default=0) > MAX_CELL:
            raise KSPDError(f"{table}, line {number} has a value of over {MAX_CELL:,} characters. Shorten it.")
        line_numbers.append(number)
    names = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    rows = [[record.get(name, "") for name in names] for record in records]
    return Cells(table, names, rows, line_numbers)


def _refuse_if_too_long(table: Path) -> None:
    """Count the lines without parsing them, so that a huge table is refused quickly."""
    line_count = 0
    with table.open("rb") as stream:
        while block := stream.read(2**22):
            line_count += block.count(b"\n")
            if line_count > MAX_ROWS + _HEADER_WITHIN:
                raise KSPDError(f"{table} has over {MAX_ROWS:,} rows. Split it, and add the parts one at a time.")


def _lines_of(table: Path, stream: TextIO) -> Iterator[str]:
    while line := stream.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise KSPDError(f"{table} has a line of over {MAX_LINE:,} characters. Give each image a line of its own.")
        # Concatenated tables have a byte-order mark each, so any line may begin with one.
        yield line.removeprefix("\ufeff")


def read_cells(table: Path, chosen: Iterable[str], of_images: bool = True) -> Cells:
    """Parse a table. The column names that the user has `chosen` help to find its header."""
    _refuse_if_too_long(table)
    try:
        with table.open(encoding="utf-8", newline="") as stream:
            lines = _lines_of(table, stream)
            if table.suffix.lower() == ".jsonl":
                return _read_json_lines(table, lines)
            names = {_as_name(name) for name in chosen if name and not name.isdigit()}
            return _read_delimited(table, lines, names, of_images)
    except UnicodeDecodeError:
        raise KSPDError(f'{table} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except csv.Error as error:
        raise KSPDError(f"{table} cannot be parsed as a table: {error}. Look for a stray quotation mark.") from None
