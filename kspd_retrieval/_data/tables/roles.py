"""Decides which of a table's columns is the path, which is the label, and so on: their roles.

A table with a column named `path` is in this library's own form. It is valid without labels, and its other columns
may be any metadata, so there a label is recognised only by its name.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..._errors import KSPDError, unknown
from ..sample import ROLES_IN_SEARCH, SPLITS
from . import names as usual
from .cells import Cells, UnclearError, names_an_image

ROLES = ("path", "label", "split", "id", "scene")
"""The roles that a user may assign to a column, with --column."""
IS_SET = {"0": False, "0.0": False, "": False, "1": True, "1.0": True}
_LIKE_BOXES = re.compile(
    r"(b|bounding)?box(es)?(xywh|xyxy|x.*|left)?|objects|[xy](cent(er|re)|min|1)|regionshapeattributes"
)


@dataclass
class Roles:
    """The `columns` of each role. Several for the label are flags, one for each class. `notes` are warnings."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    box_has_size: bool = False
    notes: list[str] = field(default_factory=list)

    def __getitem__(self, role: str) -> str | None:
        """Return the role's column, if it has exactly one."""
        names = self.columns.get(role, ())
        return names[0] if len(names) == 1 else None


def _only(cells: Cells, role: str, names: list[str]) -> list[str]:
    if len(names) > 1:
        options = " or ".join(f"--column {role}={name}" for name in names)
        question = f"In {cells.file} the {role} could be the column {' or '.join(map(repr, names))}."
        raise UnclearError(f"{question} Choose with {options}.")
    return names


def _path_column(cells: Cells, free: list[str]) -> list[str]:
    of_images = [name for name in free if names_an_image(cells.rows[0][cells.names.index(name)]) or name == "path"]
    if found := usual.in_first_group(of_images or free, usual.PATH) or of_images:
        return _only(cells, "path", found)
    raise KSPDError(f"{cells.file} has no column for the images. Name it with --column path=NAME.")


def _split_column(cells: Cells, free: list[str]) -> list[str]:
    """Return the column `split`, or else a likely one that contains only the names of splits."""
    for name in usual.in_any_group(free, usual.SPLIT) if cells.has_header else free:
        if name == "split" or {cell.lower() for cell in cells.column(name)} <= {*SPLITS, *ROLES_IN_SEARCH}:
            return [name]
    return []


def _all_of(free: list[str], group: str) -> list[str]:
    found = [usual.in_any_group(free, [name]) for name in group.split()]
    return [names[0] for names in found] if all(found) else []


def _one_hot_columns(cells: Cells, free: list[str], is_own_form: bool) -> list[str]:
    """In our own form, flags count as classes only if at least three are ever set, and exactly one in every row."""
    flags = {name: cells.column(name) for name in free if IS_SET.keys() >= set(cells.column(name))}
    set_in_row = [sum(map(IS_SET.__getitem__, row)) for row in zip(*flags.values(), strict=True)]
    ever_set = sum(any(map(IS_SET.__getitem__, column)) for column in flags.values())
    if len(flags) < 2 or (is_own_form and ever_set < 3):
        return []
    if is_own_form or list(flags) != free:
        return list(flags) if set(set_in_row) == {1} else []
    if max(set_in_row) > 1:
        raise KSPDError(
            f"{cells.place(set_in_row.index(max(set_in_row)))} marks several classes, but an image can have only one "
            "label. Mark one in each row, or use a single column with --column label=NAME."
        )
    return free


def _rivals(cells: Cells, names: Sequence[str]) -> list[str]:
    """Return the columns that divide the rows in different ways. A class's name and its number are no rivals."""
    divisions: dict[tuple[int, ...], str] = {}
    for name in names:
        numbers: dict[str, int] = {}
        divisions.setdefault(tuple(numbers.setdefault(cell, len(numbers)) for cell in cells.column(name)), name)
    return [name for division, name in divisions.items() if any(division)] or list(divisions.values())


def _label_columns(cells: Cells, free: list[str]) -> list[str]:
    is_own_form, named = "path" in cells.names, usual.in_any_group(free, usual.LABEL)
    if "label" in named:
        return ["label"]
    if not is_own_form:
        named = named or usual.in_first_group(free, usual.LABEL_IF_NO_OTHER)
    # In a table of nothing but flags, a name such as `target` may be just one of the classes.
    has_only_flags = not is_own_form and all(IS_SET.keys() >= set(cells.column(name)) for name in free)
    if (not named or has_only_flags) and (flags := _one_hot_columns(cells, free, is_own_form)):
        return flags
    if named or not cells.has_header:
        return _only(cells, "label", _rivals(cells, named) or free)
    if is_own_form or len(free) != 1:
        return []
    values = set(cells.column(free[0]))  # Labels repeat, as captions and links do not.
    return free if 4 * len(values) <= 3 * len(cells.rows) and not any(v.startswith(("{", "[")) for v in values) else []


def column_named(cells: Cells, name: str) -> str:
    """Return the table's own spelling of a column name that the user typed."""
    for column in sorted(cells.names, key=lambda column: column != name):
        if usual.plain(column) == usual.plain(name):
            return column
    raise unknown(f"column of {cells.file}:", name, cells.names)


def find_roles(cells: Cells, chosen: Mapping[str, str]) -> Roles:
    """Assign roles to the columns of a table that has rows. In `chosen`, "" says that no column has a role."""
    roles = Roles({role: [column_named(cells, name)] for role, name in chosen.items() if name})
    free = [name for name in cells.names if [name] not in roles.columns.values()]

    def assign(role: str, names: list[str]) -> None:
        if names and role not in roles.columns and (role not in chosen or role == "path"):
            roles.columns[role] = list(names)
            free[:] = [name for name in free if name not in roles.columns[role]]

    assign("path", roles.columns.get("path") or _path_column(cells, free))
    assign("split", _split_column(cells, free))
    for group in (*usual.CORNERS, *usual.CORNER_AND_SIZE):
        if "box" not in roles.columns and not _all_of(free, "x_3 y_3"):  # Those would be an outline's corners.
            assign("box", _all_of(free, group))
            roles.box_has_size = group in usual.CORNER_AND_SIZE
    for role, name in zip(("is_query", "is_gallery"), _all_of(free, "is_query is_gallery"), strict=False):
        assign(role, [name])
    assign("camera", usual.in_first_group(free, usual.CAMERA)[:1])
    scenes = usual.in_first_group(free, usual.SCENE)
    if scenes != free or "label" in chosen or "path" in cells.names:  # Otherwise it is the label.
        assign("scene", scenes[:1])
    if "label" not in chosen:
        assign("label", _label_columns(cells, free))
        if "label" not in roles.columns and set(free) - {"id"}:
            remedy = "Name one with --column label=NAME."
            roles.notes.append(f"{cells.file} has no `label` column, so its images are unlabelled. {remedy}")
    if "id" in free and ("path" in cells.names or len(set(cells.column("id")) - {""}) == len(cells.rows)):
        assign("id", ["id"])
    unread = [name for name in free if _LIKE_BOXES.fullmatch(usual.plain(name))]
    if "box" not in roles.columns and (unread := unread or (free if not cells.has_header and free[3:] else [])):
        remedy = "Give each box a row, under the header `bbox`, as left, top, width and height in pixels."
        roles.notes.append(f"The column {unread[0]!r} of {cells.file} is not read as a box. {remedy}")
    return roles
