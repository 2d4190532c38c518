"""From a table's rows to samples."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._errors import KSPDError
from ..._files import PixelBox, with_box
from ..sample import ROLES_IN_SEARCH, SPLITS, Dataset, Role, Sample, as_label, classes_of
from .cells import OWN_NAMES, Cells, read_cells
from .locating import Locator
from .roles import Roles, find_roles, one_hot_label

_YES, _NO = {"true", "1", "1.0", "yes"}, {"false", "0", "0.0", "no", "", "nan"}
_ROLES: dict[tuple[bool, bool], Role] = {(True, False): "query", (False, True): "gallery", (True, True): "both"}

Row = dict[str | None, str]


def _box(values: Row, roles: Roles) -> PixelBox | None:
    """None if the row has none. It raises a ValueError for one that is no box in pixels."""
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
    """A few are left out. If most are bad, the columns are no boxes in pixels, and `roles` may lose them."""
    bad = []
    for number, row in enumerate(cells.rows if roles.box else ()):
        try:
            _box(dict(zip(cells.names, row, strict=True)), roles)
        except ValueError:
            bad.append(number)
    if not bad:
        return set()
    cause = f"{cells.place(bad[0])} has no box in pixels under {', '.join(roles.box)}."
    if 2 * len(bad) <= len(cells.rows):
        notes.append(f"{cause} Left out {len(bad):,} such rows.")
        return set(bad)
    if "path" not in cells.names:
        raise KSPDError(f"{cause} Give four numbers, in pixels and not in fractions.")
    notes.append(f"{cause} So these are plain columns, and the whole photographs are used.")
    roles.box = ()
    return set()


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
    hidden = {*OWN_NAMES, roles.path, roles.split, *(() if roles.path == "path" else roles.one_hot)}
    if roles.path.isdigit():  # With no header it has no name.
        hidden.add(roles.label)
    return Sample(
        path=with_box(locate(name, [values[roles.split], label or ""]), _box(values, roles)),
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
    notes = [roles.note] if roles.note else []
    left_out = _rows_with_bad_boxes(cells, roles, notes)
    locate = Locator(table, [name.replace("\\", "/") for name in cells.column(roles.path)])
    samples: dict[Path, Sample] = {}
    ids: set[str] = set()
    for number, row in enumerate(cells.rows):
        values: Row = {None: ""}  # So a role that no column has gets an empty cell.
        values.update(zip(cells.names, row, strict=True))
        # Joined tables repeat the header.
        if number in left_out or (cells.has_header and values[roles.path].lower() == roles.path.lower()):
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
    return Dataset(table, found, classes_of(found), names, "a table", used, notes)
