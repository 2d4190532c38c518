"""DATA as a table of `path`, `label` and optional `split` and `id`, as spreadsheets save it."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from .._console import warn
from .._errors import KSPDError
from .._files import absolute, as_on_disk
from .sample import SPLITS, Dataset, Sample, as_label, classes_of

MAX_ROWS = 20_000_000
EXTENSIONS = (".csv", ".tsv", ".txt")
_HEADER_WITHIN = 20
_KNOWN = ("path", "label", "split", "id")


def _find_header(lines: list[str], table: Path) -> tuple[int, str, list[str]]:
    """The number of the header's last line, its delimiter and its column names."""
    found = []
    # The header is the one row whose content is known, so it settles the delimiter without a guess.
    for start, delimiter in itertools.product(range(len(lines)), ",;\t"):
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        cells = [cell.strip() for cell in next(reader)]
        names = [cell.lower() if cell.lower() in _KNOWN else cell for cell in cells]
        if "path" in names:
            while not names[-1]:
                names.pop()
            found.append((start + reader.line_num, delimiter, names))
    if found:
        number, delimiter, names = max(found, key=lambda header: len(set(header[2]) & set(_KNOWN)))
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise KSPDError(f"{table} has two columns named {twice[0]!r}. Rename or delete one.")
        return number, delimiter, names
    raise KSPDError(
        f"{table} has no header with a `path` column in its first {_HEADER_WITHIN} lines. "
        "Start it with the line `path,label`, separated by commas, semicolons or tabs."
    )


def _rows(table: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row that is not blank, with its place for a message."""
    with table.open(encoding="utf-8", newline="") as stream:
        lines = (line.removeprefix("\ufeff") for line in stream)  # Joined tables have a byte-order mark each.
        first = list(itertools.islice(lines, _HEADER_WITHIN))
        header_line, delimiter, names = _find_header(first, table)
        if "label" not in names and any(name and name not in _KNOWN for name in names):
            warn(f"{table} has no `label` column, so its images are unlabelled.")
        body = itertools.chain(first[header_line:], lines)
        reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            place = f"{table}, line {header_line + reader.line_num}"
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise KSPDError(
                    f"{place} has more cells than the header. Name the column, or quote a cell with {delimiter!r}."
                )
            values = {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if name}
            if any(values.values()) and values["path"].lower() != "path":  # Joined tables repeat the header.
                yield place, values


def _sample(place: str, values: dict[str, str], folder: Path) -> Sample:
    if not values["path"]:
        raise KSPDError(f"{place} has no path. Fill it in, or delete the row.")
    if "\0" in values["path"]:
        raise KSPDError(f"{place} holds zero bytes, so the table is damaged. Save it again.")
    if values.get("id") == "":
        raise KSPDError(f"{place} has no id. Fill it in, or delete the `id` column.")
    split = values.get("split", "").lower()
    if split and split not in SPLITS:
        raise KSPDError(f"{place} has the split {values['split']!r}. Use train, val or test.")
    path = values["path"].replace("\\", "/")
    start = folder.resolve() if path.startswith("../") else folder  # Up from a link's target.
    return Sample(
        path=as_on_disk(absolute(start / path)),
        label=as_label(values.get("label", "")),
        split=SPLITS.get(split),
        id=values.get("id"),
        meta={name: value for name, value in values.items() if name not in _KNOWN},
    )


def _refuse_if_too_long(table: Path) -> None:
    with table.open("rb") as stream:
        lines = itertools.accumulate(block.count(b"\n") for block in iter(lambda: stream.read(2**22), b""))
        if any(count > MAX_ROWS + _HEADER_WITHIN for count in lines):
            raise KSPDError(f"{table} has over {MAX_ROWS:,} rows. Split it, and add the parts one at a time.")


def read_table(table: Path) -> Dataset:
    """Paths are relative to the table. Every cell is text; other columns become `Sample.meta`."""
    _refuse_if_too_long(table)
    samples: dict[Path, Sample] = {}
    ids: set[str] = set()
    values: dict[str, str] = {}
    try:
        for place, values in _rows(table):
            sample = _sample(place, values, table.parent)
            if (earlier := samples.setdefault(sample.path, sample)) != sample:
                raise KSPDError(f"{place} lists {values['path']} again, with other values. Keep one of the rows.")
            if sample.id is not None and earlier is sample:
                if sample.id in ids:
                    raise KSPDError(f"{place} repeats the id {sample.id!r}. Give each image its own.")
                ids.add(sample.id)
            if (sample.split is None) != (next(iter(samples.values())).split is None):
                raise KSPDError(f"{place}: some rows have a split and others none. Give one to all, or to none.")
    except UnicodeDecodeError:
        raise KSPDError(f'{table} is not UTF-8 text. Save it again as "CSV UTF-8".') from None
    except csv.Error as error:
        raise KSPDError(f"{table} is not a sound table: {error}. Look for a stray quotation mark.") from None
    return Dataset(table, list(samples.values()), classes_of(samples.values()), list(values))
