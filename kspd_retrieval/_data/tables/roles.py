"""Which of a table's columns is the path, which the label, and so on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..._errors import KSPDError, unknown
from ..sample import ROLES_IN_SEARCH, SPLITS
from . import names as usual
from .cells import Cells, names_an_image

ROLES = ("path", "label", "split", "id")
"""Those that a user may give to any column."""
_ONE_HOT = {"0": False, "0.0": False, "": False, "1": True, "1.0": True}


@dataclass
class Roles:
    """The columns' names.

    Attributes:
        one_hot: In place of `label`, a column for each class.
        box: Left, top, right and bottom, or with `box_has_size` left, top, width and height.
        camera, sequence: See `Sample.scene`.
        note: What the user should know of this reading.
    """

    path: str
    label: str | None = None
    split: str | None = None
    id: str | None = None
    one_hot: Sequence[str] = ()
    is_query: str | None = None
    is_gallery: str | None = None
    camera: str | None = None
    sequence: str | None = None
    box: Sequence[str] = ()
    box_has_size: bool = False
    note: str | None = field(default=None, compare=False)

    def in_use(self) -> dict[str, list[str]]:
        """For each role that has any, its columns."""
        single = ("path", "label", "split", "id", "is_query", "is_gallery", "camera", "sequence")
        columns = {role: [name] for role in single if (name := getattr(self, role))}
        several = {"label": list(self.one_hot), "box": list(self.box)}
        return columns | {role: names for role, names in several.items() if names}


def _question(cells: Cells, role: str, names: Sequence[str]) -> str:
    options = " or ".join(f"--column {role}={name}" for name in names)
    return f"In {cells.file} the {role} could be the column {' or '.join(map(repr, names))}. Choose with {options}."


def _first_group(names: list[str], groups: Sequence[str]) -> list[str]:
    return next(filter(None, (usual.among(names, group) for group in groups)), [])


def _path_column(cells: Cells, free: list[str]) -> str:
    if "path" in free:
        return "path"
    first = dict(zip(cells.names, cells.rows[0], strict=True)) if cells.rows else {}
    of_images = [name for name in free if names_an_image(first.get(name, ""))]
    found = _first_group(of_images, usual.PATH) or of_images or _first_group(free, usual.PATH)
    if not found:
        raise KSPDError(f"{cells.file} has no column for the images. Name it with --column path=NAME.")
    if len(found) > 1:
        raise KSPDError(_question(cells, "path", found))
    return found[0]


def _split_column(cells: Cells, free: list[str]) -> str | None:
    """One with another name than `split` counts only if it holds nothing else."""
    if "split" in free:
        return "split"
    for name in usual.among(free, " ".join(usual.SPLIT)) if cells.has_header else free:
        if {cell.lower() for cell in cells.column(name)} <= {*SPLITS, *ROLES_IN_SEARCH}:
            return name
    return None


def _box_columns(free: list[str]) -> tuple[list[str], bool]:
    for group in (*usual.CORNERS, *usual.CORNER_AND_SIZE):
        if all(found := [usual.among(free, name) for name in group.split()]):
            return [names[0] for names in found], group in usual.CORNER_AND_SIZE
    return [], False


def _is_flag(cells: Cells, name: str) -> bool:
    return all(cell in _ONE_HOT for cell in cells.column(name))


def _repeats(cells: Cells, name: str) -> bool:
    """As labels do, and captions, links and sizes do not."""
    values = set(cells.column(name))
    return 4 * len(values) <= 3 * len(cells.rows) and not any(value.startswith(("{", "[")) for value in values)


def _one_hot_columns(cells: Cells, free: list[str], is_own_form: bool) -> list[str]:
    """Beside a column `path` they may be any flags. There it takes three in use, and exactly one in every row."""
    flags = [name for name in free if _is_flag(cells, name)]
    used = [name for name in flags if any(map(_ONE_HOT.__getitem__, cells.column(name)))]
    if len(flags) < 2 or (is_own_form and len(used) < 3):
        return []
    counts = [sum(map(_ONE_HOT.__getitem__, row)) for row in zip(*map(cells.column, flags), strict=True)]
    if is_own_form or flags != free:
        return flags if set(counts) == {1} else []
    if max(counts, default=0) > 1:
        raise KSPDError(
            f"{cells.place(counts.index(max(counts)))} marks several classes, and an image has one label. "
            "Mark one in each row, or use a single column with --column label=NAME."
        )
    return flags


def one_hot_label(values: Mapping[str, str], columns: Sequence[str]) -> str:
    """Roboflow has a class of its own for images with none."""
    return next((name for name in columns if _ONE_HOT[values[name]] and name != "Unlabeled"), "")


def _find_label(cells: Cells, roles: Roles, free: list[str]) -> None:
    is_own_form = "path" in cells.names  # Such a table is sound with no label, so doubt only gets a note.
    found = _first_group(free, usual.LABEL)
    if not (found or is_own_form):
        found = _first_group(free, usual.LABEL_IF_NO_OTHER)
    if not found or (found != ["label"] and not is_own_form and all(_is_flag(cells, name) for name in free)):
        roles.one_hot = _one_hot_columns(cells, free, is_own_form)  # A class may be called `target`.
    if roles.one_hot:
        return
    if not found and not is_own_form and (not cells.has_header or (len(free) == 1 and _repeats(cells, free[0]))):
        found = free
    if len(found) == 1:
        roles.label = found[0]
    elif found and not is_own_form:
        raise KSPDError(_question(cells, "label", found))
    elif found:
        roles.note = f"{_question(cells, 'label', found)} Until then its images are unlabelled."
    elif set(free) - {"id"}:
        roles.note = (
            f"{cells.file} has no `label` column, so its images are unlabelled. Name one with --column label=NAME."
        )


def _is_id(cells: Cells) -> bool:
    ids = list(cells.column("id"))
    return "path" in cells.names or (all(ids) and len(set(ids)) == len(ids))


def find_roles(cells: Cells, chosen: Mapping[str, str]) -> Roles:
    """`chosen` has the user's choices. An empty one says that no column has that role."""
    given: dict[str, str | None] = {}
    for role, name in chosen.items():
        matches = [name] if name in cells.names else [n for n in cells.names if usual.plain(n) == usual.plain(name)]
        if name and not matches:
            raise unknown(f"column of {cells.file}:", name, cells.names)
        given[role] = matches[0] if name else None

    def free(roles: Roles | None = None) -> list[str]:
        used = {*given.values(), *(name for names in (roles.in_use() if roles else {}).values() for name in names)}
        return [name for name in cells.names if name not in used]

    roles = Roles(given.get("path") or _path_column(cells, free()), given.get("label"), id=given.get("id"))
    roles.split = given["split"] if "split" in given else _split_column(cells, free(roles))
    roles.box, roles.box_has_size = _box_columns(free(roles))
    queries, gallery = usual.among(free(roles), "is_query"), usual.among(free(roles), "is_gallery")
    if queries and gallery:
        roles.is_query, roles.is_gallery = queries[0], gallery[0]
    roles.camera = next(iter(_first_group(free(roles), usual.CAMERA)), None)
    roles.sequence = next(iter(usual.among(free(roles), "sequence")), None)
    if "label" not in given:
        _find_label(cells, roles, free(roles))
    if "id" not in given and "id" in free(roles) and _is_id(cells):
        roles.id = "id"
    return roles
