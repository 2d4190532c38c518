"""Decides which of a table's columns is the path, which is the label, and so on.

What a column is used for is its role. A column is free while it has no role yet.

A table with a column named `path` is in this library's own form. Such a table is valid without
labels, and its other columns may be any metadata, so less is guessed about it than about others.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from ..._errors import KSPDError, unknown
from ..sample import ROLES_IN_SEARCH, SPLITS
from . import names as usual_names
from .cells import Cells, names_an_image

ROLES = ("path", "label", "split", "id", "scene")
"""The roles that a user may assign to a column, with --column."""
_ONE_HOT = {"0": False, "0.0": False, "": False, "1": True, "1.0": True}


@dataclass
class Roles:
    """The name of the column that has each role.

    Attributes:
        one_hot: One column of 0 and 1 for each class, in place of `label`.
        box: The columns for left, top, right and bottom. With `box_has_size`, the last two are
            the width and the height.
        scene, camera: The columns that determine `Sample.scene`.
        note: A warning for the user about these choices.
    """

    path: str
    label: str | None = None
    split: str | None = None
    id: str | None = None
    one_hot: Sequence[str] = ()
    is_query: str | None = None
    is_gallery: str | None = None
    camera: str | None = None
    scene: str | None = None
    box: Sequence[str] = ()
    box_has_size: bool = False
    note: str | None = field(default=None, compare=False)

    def in_use(self) -> dict[str, list[str]]:
        """Map each role that has any columns to their names."""
        columns = {}
        for role in (*ROLES, "is_query", "is_gallery", "camera"):
            if name := getattr(self, role):
                columns[role] = [name]
        if self.one_hot:
            columns["label"] = list(self.one_hot)
        if self.box:
            columns["box"] = list(self.box)
        return columns


def _ask_to_choose(cells: Cells, role: str, names: Sequence[str]) -> str:
    columns = " or ".join(map(repr, names))
    options = " or ".join(f"--column {role}={name}" for name in names)
    return f"In {cells.file} the {role} could be the column {columns}. Choose with {options}."


def _path_column(cells: Cells, free: list[str]) -> str:
    if "path" in free:
        return "path"
    first_row = dict(zip(cells.names, cells.rows[0], strict=True))
    with_image_names = [name for name in free if names_an_image(first_row[name])]
    if with_image_names:
        found = usual_names.in_first_group(with_image_names, usual_names.PATH) or with_image_names
    else:
        found = usual_names.in_first_group(free, usual_names.PATH)
    if not found:
        raise KSPDError(f"{cells.file} has no column for the images. Name it with --column path=NAME.")
    if len(found) > 1:
        raise KSPDError(_ask_to_choose(cells, "path", found))
    return found[0]


def _split_column(cells: Cells, free: list[str]) -> str | None:
    """Return the column `split`, or else a likely one that contains only the names of splits."""
    if "split" in free:
        return "split"
    candidates = usual_names.in_any_group(free, usual_names.SPLIT) if cells.has_header else free
    for name in candidates:
        values = {cell.lower() for cell in cells.column(name)}
        if values <= {*SPLITS, *ROLES_IN_SEARCH}:
            return name
    return None


def _box_columns(free: list[str]) -> tuple[list[str], bool]:
    """Return the four columns of a box, if any, and whether the last two are its size."""
    for group in (*usual_names.CORNERS, *usual_names.CORNER_AND_SIZE):
        found = [usual_names.among(free, name) for name in group.split()]
        if all(found):
            return [names[0] for names in found], group in usual_names.CORNER_AND_SIZE
    return [], False


def _is_flag(cells: Cells, name: str) -> bool:
    """Return whether a column contains only zeros, ones and empty cells."""
    return all(cell in _ONE_HOT for cell in cells.column(name))


def _repeats_like_labels(cells: Cells, name: str) -> bool:
    """Return whether a column's values repeat, as labels do and captions or links do not."""
    values = set(cells.column(name))
    repeats = 4 * len(values) <= 3 * len(cells.rows)
    return repeats and not any(value.startswith(("{", "[")) for value in values)


def _one_hot_columns(cells: Cells, free: list[str], is_own_form: bool) -> list[str]:
    """Return the columns that encode the label as one flag for each class, if there are such.

    In our own form, flags may be any metadata. There they count as classes only if at least three
    of them are ever set, and exactly one is set in every row.
    """
    flags = [name for name in free if _is_flag(cells, name)]
    is_set = _ONE_HOT.__getitem__
    ever_set = [name for name in flags if any(map(is_set, cells.column(name)))]
    if len(flags) < 2 or (is_own_form and len(ever_set) < 3):
        return []
    rows = zip(*map(cells.column, flags), strict=True)
    set_in_row = [sum(map(is_set, row)) for row in rows]
    if is_own_form or flags != free:
        return flags if set(set_in_row) == {1} else []
    # The table has nothing but flags, so they are its classes. A row with none set is unlabelled.
    most_set = max(set_in_row)
    if most_set > 1:
        place = cells.place(set_in_row.index(most_set))
        raise KSPDError(
            f"{place} marks several classes, but an image can have only one label. "
            "Mark one in each row, or use a single column with --column label=NAME."
        )
    return flags


def one_hot_label(values: Mapping[str, str], columns: Sequence[str]) -> str:
    """Return the name of the column that is set in a row, or "" if none is."""
    for name in columns:
        # Roboflow marks the images that have no class in a column named "Unlabeled".
        if _ONE_HOT[values[name]] and name != "Unlabeled":
            return name
    return ""


def _find_label(cells: Cells, roles: Roles, free: list[str]) -> None:
    """Set `roles.label` or `roles.one_hot`, or say in `roles.note` why there is no label."""
    is_own_form = "path" in cells.names
    found = usual_names.in_first_group(free, usual_names.LABEL)
    if not found and not is_own_form:
        found = usual_names.in_first_group(free, usual_names.LABEL_IF_NO_OTHER)

    # In a table of nothing but flags, a name such as `target` may be just one of the classes.
    may_be_a_class = found != ["label"] and not is_own_form
    if not found or (may_be_a_class and all(_is_flag(cells, name) for name in free)):
        roles.one_hot = _one_hot_columns(cells, free, is_own_form)
    if roles.one_hot:
        return

    if not found and not is_own_form:
        # No name is recognised, so the label can only be whatever column is left.
        is_one_left = len(free) == 1
        if not cells.has_header or (is_one_left and _repeats_like_labels(cells, free[0])):
            found = free

    if len(found) == 1:
        roles.label = found[0]
    elif found:
        question = _ask_to_choose(cells, "label", found)
        if not is_own_form:
            raise KSPDError(question)
        roles.note = f"{question} Until then its images are unlabelled."
    elif set(free) - {"id"}:
        roles.note = (
            f"{cells.file} has no `label` column, so its images are unlabelled. Name one with --column label=NAME."
        )


def _id_column_is_usable(cells: Cells) -> bool:
    """Outside our own form, a column `id` supplies the ids only if they are complete and unique."""
    if "path" in cells.names:
        return True
    ids = list(cells.column("id"))
    return all(ids) and len(set(ids)) == len(ids)


def column_named(cells: Cells, name: str) -> str:
    """Return the table's own spelling of a column name that the user typed."""
    if name in cells.names:
        return name
    for column in cells.names:
        if usual_names.plain(column) == usual_names.plain(name):
            return column
    raise unknown(f"column of {cells.file}:", name, cells.names)


def find_roles(cells: Cells, chosen: Mapping[str, str]) -> Roles:
    """Assign roles to the columns of a table that has at least one row.

    Args:
        chosen: The column that the user chose for each role, if any. An empty name means that no
            column has that role.
    """
    given = {role: column_named(cells, name) if name else None for role, name in chosen.items()}
    not_given = [name for name in cells.names if name not in given.values()]
    path = given.get("path") or _path_column(cells, not_given)
    roles = Roles(path, label=given.get("label"), id=given.get("id"), scene=given.get("scene"))

    def free() -> list[str]:
        used = set(chain.from_iterable(roles.in_use().values()))
        return [name for name in not_given if name not in used]

    if "split" in given:
        roles.split = given["split"]
    else:
        roles.split = _split_column(cells, free())
    roles.box, roles.box_has_size = _box_columns(free())
    is_query = usual_names.among(free(), "is_query")
    is_gallery = usual_names.among(free(), "is_gallery")
    if is_query and is_gallery:
        roles.is_query = is_query[0]
        roles.is_gallery = is_gallery[0]
    if cameras := usual_names.in_first_group(free(), usual_names.CAMERA):
        roles.camera = cameras[0]
    scenes = usual_names.in_first_group(free(), usual_names.SCENE)
    is_only_label = scenes == free() and "label" not in given and "path" not in cells.names
    if scenes and "scene" not in given and not is_only_label:
        roles.scene = scenes[0]
    if "label" not in given:
        _find_label(cells, roles, free())
    if "id" not in given and "id" in free() and _id_column_is_usable(cells):
        roles.id = "id"
    return roles
