"""From a table's rows to samples."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._errors import KSPDError
from ..._files import with_box
from ..sample import ROLES_IN_SEARCH, SPLITS, Dataset, Role, Sample, as_label, classes_of
from .cells import OWN_NAMES, read_cells
from .locating import Locator
from .roles import Roles, find_roles, one_hot_label

_YES, _NO = {"true", "1", "1.0", "yes"}, {"false", "0", "0.0", "no", "", "nan"}
_ROLES: dict[tuple[bool, bool], Role] = {(True, False): "query", (False, True): "gallery", (True, True): "both"}

Row = dict[str | None, str]


def _box(place: str, values: Row, roles: Roles) -> tuple[int, int, int, int] | None:
    cells = [values[name] for name in roles.box]
    if all(cell.lower() in ("", "nan") for cell in cells):
        return None
    try:
        left, top, right, bottom = sides = [float(cell) for cell in cells]
    except ValueError:
        sides = [math.nan]
    if not all(map(math.isfinite, sides)):
        raise KSPDError(f"{place} has the box {', '.join(cells)}. Give four numbers, or leave all four empty.")
    if roles.box_has_size:
        right, bottom = left + right, top + bottom
    left, top, right, bottom = (max(0, round(side)) for side in (left, top, right, bottom))
    if min(right - left, bottom - top) < 2:
        named = ", ".join(f"{name}={cell}" for name, cell in zip(roles.box, cells, strict=True))
        raise KSPDError(f"{place} has a box with nothing in it ({named}). Give it in pixels, not in fractions.")
    return left, top, right, bottom


def _flag(place: str, values: Row, name: str | None) -> bool:
    if (cell := values[name].lower()) not in _YES | _NO:
        raise KSPDError(f"{place} has {values[name]!r} under {name}. Use true or false.")
    return cell in _YES


def _split_and_role(place: str, values: Row, roles: Roles) -> tuple[str | None, Role | None]:
    split = values[roles.split].lower()
    if split in ROLES_IN_SEARCH:
        return "test", ROLES_IN_SEARCH[split]
    if split and split not in SPLITS:
        raise KSPDError(
            f"{place} has the split {values[roles.split]!r}. Use train, val or test, or query and gallery. "
            "If that column is no split, give --column split= with nothing after it."
        )
    role = _ROLES.get((_flag(place, values, roles.is_query), _flag(place, values, roles.is_gallery)))
    if roles.is_query and not roles.split:
        return "test" if role else "train", role
    return SPLITS.get(split), role


def _sample(place: str, values: Row, roles: Roles, locate: Locator) -> Sample:
    if not (name := values[roles.path].replace("\\", "/")):
        raise KSPDError(f"{place} has no path. Fill it in, or delete the row.")
    if "\0" in name:
        raise KSPDError(f"{place} holds zero bytes, so the table is damaged. Save it again.")
    if roles.id and not values[roles.id]:
        raise KSPDError(f"{place} has no id. Fill it in, or delete the `{roles.id}` column.")
    texts = {column: cell for column, cell in values.items() if column is not None}
    label = as_label(one_hot_label(texts, roles.one_hot) or values[roles.label])
    split, role = _split_and_role(place, values, roles)
    scene = values[roles.sequence] or (values[roles.camera] and f"{label} on camera {values[roles.camera]}")
    # A column that gives the label under another name stays a column too, for the filters that name it.
    hidden = {*OWN_NAMES, roles.path, roles.split, *roles.one_hot}
    if roles.path.isdigit():  # With no header it has no name.
        hidden.add(roles.label)
    return Sample(
        path=with_box(locate(name, [values[roles.split], label or ""]), _box(place, values, roles)),
        label=label,
        split=split,
        id=values[roles.id] or None,
        meta={column: cell for column, cell in texts.items() if column not in hidden},
        role=role,
        scene=scene if role and scene else None,
    )


def read_table(table: Path, columns: Mapping[str, str]) -> Dataset:
    """Every cell is text. `columns` has the user's choices, by role. Other columns become `Sample.meta`."""
    cells = read_cells(table, columns.values())
    if not cells.rows:
        return Dataset(table, [], [])
    roles = find_roles(cells, columns)
    locate = Locator(table, [name.replace("\\", "/") for name in cells.column(roles.path)])
    samples: dict[Path, Sample] = {}
    ids: set[str] = set()
    for number, row in enumerate(cells.rows):
        values: Row = {None: ""}  # So a role that no column has gets an empty cell.
        values.update(zip(cells.names, row, strict=True))
        if values[roles.path].lower() == roles.path.lower() and cells.has_header:  # Joined tables repeat the header.
            continue
        sample = _sample(place := cells.place(number), values, roles, locate)
        if (earlier := samples.setdefault(sample.path, sample)) != sample:
            if {earlier.role, sample.role} != {"query", "gallery"} or earlier.label != sample.label:
                raise KSPDError(f"{place} lists {values[roles.path]} again, with other values. Keep one of the rows.")
            samples[sample.path] = replace(earlier, role="both")
        if sample.id is not None and earlier is sample:
            if sample.id in ids:
                raise KSPDError(f"{place} repeats the id {sample.id!r}. Give each image its own.")
            ids.add(sample.id)
        if (sample.split is None) != (next(iter(samples.values())).split is None):
            raise KSPDError(f"{place}: some rows have a split and others none. Give one to all, or to none.")
    used = roles.in_use()
    if not any(sample.role for sample in samples.values()):
        used = {role: names for role, names in used.items() if role not in ("camera", "sequence")}
    names = list(dict.fromkeys([*cells.names, *used.keys() & {"label"}]))
    found = list(samples.values())
    return Dataset(table, found, classes_of(found), names, "a table", used, [roles.note] if roles.note else [])
