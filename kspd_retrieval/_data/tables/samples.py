"""Turns a table's rows into samples."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._errors import KSPDError
from ..._files import PixelBox, with_box
from ..sample import ROLES_IN_SEARCH, SPLITS, Dataset, Role, Sample, as_label, as_scene, classes_of, require_printable
from .cells import OWN_NAMES, Cells, read_cells
from .locating import Locator
from .names import SCENE, in_any_group
from .roles import Roles, find_roles, one_hot_label

_YES = {"true", "1", "1.0", "yes"}
_NO = {"false", "0", "0.0", "no", "", "nan"}
# An image's role, by its cells under `is_query` and `is_gallery`.
_ROLE_BY_FLAGS: dict[tuple[bool, bool], Role] = {
    (True, False): "query",
    (False, True): "gallery",
    (True, True): "both",
}

Row = dict[str | None, str]
"""A row's cells by column. None maps to "", so a role that has no column reads as an empty cell."""


def _box(values: Row, roles: Roles) -> PixelBox | None:
    """Return a row's box, if it has one. Raise ValueError if the cells are not a box in pixels."""
    cells = [values[name] for name in roles.box]
    if all(cell.lower() in ("", "nan") for cell in cells):
        return None
    left, top, right, bottom = map(float, cells)
    if roles.box_has_size:
        right, bottom = left + right, top + bottom
    if not math.isfinite(left + top + right + bottom):
        raise ValueError
    left, top, right, bottom = (max(0, round(side)) for side in (left, top, right, bottom))
    if min(right - left, bottom - top) < 2:
        raise ValueError
    return left, top, right, bottom


def _rows_with_bad_boxes(cells: Cells, roles: Roles, notes: list[str]) -> set[int]:
    """Return the positions of the rows to leave out for an invalid box, and add to `notes`.

    If most rows are invalid, the columns are not boxes in pixels. A table with a column `path` is
    then read without boxes, by clearing `roles.box`. Any other table is refused.
    """
    if not roles.box:
        return set()
    bad = []
    for number, row in enumerate(cells.rows):
        try:
            _box(dict(zip(cells.names, row, strict=True)), roles)
        except ValueError:
            bad.append(number)
    if not bad:
        return set()
    cause = f"{cells.place(bad[0])} has no valid box in the columns {', '.join(roles.box)}."
    if 2 * len(bad) <= len(cells.rows):
        notes.append(f"{cause} Left out {len(bad):,} such rows.")
        return set(bad)
    if "path" not in cells.names:
        raise KSPDError(f"{cause} Give four numbers, in pixels and not in fractions.")
    notes.append(f"{cause} They are read as plain columns, and whole photographs are used.")
    roles.box = ()
    return set()


def _flag(place: str, values: Row, name: str | None) -> bool:
    cell = values[name].lower()
    if cell not in _YES | _NO:
        raise KSPDError(f"{place} has {values[name]!r} under {name}. Use true or false.")
    return cell in _YES


def _split_and_role(place: str, values: Row, roles: Roles) -> tuple[str | None, Role | None]:
    split = values[roles.split].lower()
    if split in ROLES_IN_SEARCH:
        return "test", ROLES_IN_SEARCH[split]
    if split and split not in SPLITS:
        raise KSPDError(
            f"{place} has the split {values[roles.split]!r}. "
            "Use train, val or test, or query and gallery. "
            "If that column is not a split, give --column split= with nothing after it."
        )
    is_query = _flag(place, values, roles.is_query)
    is_gallery = _flag(place, values, roles.is_gallery)
    role = _ROLE_BY_FLAGS.get((is_query, is_gallery))
    if roles.is_query and not roles.split:
        return ("test" if role else "train"), role
    return SPLITS.get(split), role


def _scene(values: Row, roles: Roles, label: str | None, role: Role | None) -> str | None:
    if scene := as_scene(values[roles.scene]):
        return scene
    if role and (camera := values[roles.camera]):
        return f"{label} on camera {camera}"
    return None


def _hidden_columns(roles: Roles) -> set[str | None]:
    """Return the columns that do not become `Sample.meta`.

    A label column with another name, such as `breed`, is not hidden, so that filters can use it.
    """
    hidden = {*OWN_NAMES, roles.path, roles.split}
    if roles.path != "path":
        hidden.update(roles.one_hot)
    if roles.path.isdigit():  # The table has no header, so the label's column has no name to use.
        hidden.add(roles.label)
    return hidden


def _sample(place: str, values: Row, roles: Roles, locate: Locator) -> Sample:
    """Return the sample of one row. `place` names that row in errors."""
    name = values[roles.path].replace("\\", "/")
    if not name:
        raise KSPDError(f"{place} has no path. Fill it in, or delete the row.")
    if "\0" in name:
        raise KSPDError(f"{place} contains null bytes, so the table is damaged. Save it again.")
    if roles.id and not values[roles.id]:
        raise KSPDError(f"{place} has no id. Fill it in, or delete the `{roles.id}` column.")
    texts = {column: cell for column, cell in values.items() if column is not None}
    try:
        label = as_label(one_hot_label(texts, roles.one_hot) or values[roles.label])
        require_printable("The id", values[roles.id])
    except KSPDError as error:
        raise KSPDError(f"{place}: {error}") from None
    split, role = _split_and_role(place, values, roles)
    file = locate(name, hints=[values[roles.split], label or ""])
    hidden = _hidden_columns(roles)
    if roles.scene and not in_any_group([roles.scene], SCENE):  # An index knows the column only by a usual name.
        texts["scene"] = values[roles.scene]
    return Sample(
        path=with_box(file, _box(values, roles)),
        label=label,
        split=split,
        id=values[roles.id] or None,
        meta={column: cell for column, cell in texts.items() if column not in hidden},
        role=role,
        scene=_scene(values, roles, label, role),
    )


def _samples(cells: Cells, roles: Roles, left_out: set[int]) -> list[Sample]:
    """Return one sample for each image, and check that the rows are consistent with each other."""
    locate = Locator(cells.file, [name.replace("\\", "/") for name in cells.column(roles.path)])
    samples: dict[Path, Sample] = {}
    ids: set[str] = set()
    for number, row in enumerate(cells.rows):
        values: Row = {None: ""}
        values.update(zip(cells.names, row, strict=True))
        # Tables that were concatenated repeat the header.
        is_header = cells.has_header and values[roles.path].lower() == roles.path.lower()
        if number in left_out or is_header:
            continue
        place = cells.place(number)
        sample = _sample(place, values, roles, locate)
        earlier = samples.get(sample.path)
        if earlier is None:
            samples[sample.path] = sample
            if sample.id in ids:
                raise KSPDError(f"{place} repeats the id {sample.id!r}. Give each image its own.")
            if sample.id is not None:
                ids.add(sample.id)
        elif earlier != sample:
            # An image may be listed once as a query and once in the gallery.
            if {earlier.role, sample.role} != {"query", "gallery"} or earlier.label != sample.label:
                raise KSPDError(f"{place} lists {values[roles.path]} again, with other values. Keep one of the rows.")
            samples[sample.path] = replace(earlier, role="both")
        first = next(iter(samples.values()))
        if (sample.split is None) != (first.split is None):
            raise KSPDError(
                f"{place}: some rows have a split and others do not. Give a split in every row, or in none."
            )
    return list(samples.values())


def read_table(table: Path, columns: Mapping[str, str]) -> Dataset:
    """Read a table of images. Every cell is kept as text, and other columns become `Sample.meta`.

    Args:
        columns: The column that the user chose for each role, such as {"label": "breed"}.
    """
    cells = read_cells(table, columns.values())
    if not cells.rows:
        return Dataset(table, [], [])
    roles = find_roles(cells, columns)
    notes = [roles.note] if roles.note else []
    left_out = _rows_with_bad_boxes(cells, roles, notes)
    samples = _samples(cells, roles, left_out)

    used = roles.in_use()
    if not any(sample.role for sample in samples):  # Cameras matter only to queries and a gallery.
        used.pop("camera", None)
    names = list(cells.names)
    if "label" in used and "label" not in names:
        names.append("label")
    classes = classes_of(samples)
    return Dataset(table, samples, classes, columns=names, kind="a table", roles=used, notes=notes)
