"""Turns a table's rows into samples."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..._errors import KSPDError
from ..._files import PixelBox, box_of, file_of, pixel_box, with_box
from ..images import shape_of
from ..sample import ROLES_IN_SEARCH, SPLITS, Dataset, Role, Sample, as_label, as_scene, classes_of, require_printable
from .cells import Cells, UnclearError, read_cells
from .damage import require_unrounded_ids, undamaged_labels
from .locating import Locator
from .names import OWN, SCENE, in_any_group
from .roles import IS_SET, Roles, find_roles

_BOXES_TRIED = 64
_FLAGS = IS_SET | {"true": True, "yes": True, "false": False, "no": False, "nan": False}
_ROLES: dict[tuple[bool, ...], Role] = {(True, False): "query", (False, True): "gallery", (True, True): "both"}


def _box(cells: tuple[str, ...], has_size: bool) -> PixelBox | None:
    """Return a row's box, if it has one. Raise ValueError if the cells are not a box in pixels."""
    if all(cell.lower() in ("", "nan", "na") for cell in cells):
        return None
    if len(cells) == 1:
        cell = re.sub(r"np\.\w+|[][()]", "", cells[0]).strip()  # pandas writes NumPy's numbers as np.float64(1.0).
        cells = tuple(re.split(r"\s*;\s*" if ";" in cell else r"[\s,]+", cell))
    left, top, right, bottom = (float(cell.replace(",", ".")) for cell in cells)
    return pixel_box(left, top, right + left * has_size, bottom + top * has_size)


def _boxes(cells: Cells, roles: Roles) -> dict[int, PixelBox | None]:
    """Return the box of each row, other than the few whose box is not valid."""
    if not (names := roles.columns.get("box")):
        return dict.fromkeys(range(len(cells.rows)))
    boxes, bad = {}, []
    for row, values in enumerate(zip(*map(cells.column, names), strict=True)):
        try:
            boxes[row] = _box(values, roles.box_has_size)
        except ValueError:
            bad.append(row)
    if bad:
        cause = f"{cells.place(bad[0])} has no valid box under {', '.join(names)}."
        if len(bad) > sum(map(bool, boxes.values())):
            raise UnclearError(f"{cause} Give four numbers, in pixels and not in fractions, or rename what is no box.")
        roles.notes.append(f"{cause} Left out {len(bad):,} such rows.")
    return boxes


def _require_fitting_boxes(table: Path, samples: list[Sample]) -> None:
    """A few boxes may run over an edge. If many of a sample do, all were measured in another way."""
    boxed, shape_once = [sample.path for sample in samples if box_of(sample.path)], functools.cache(shape_of)
    shapes = {path: shape for path in boxed[:: 1 + len(boxed) // _BOXES_TRIED] if (shape := shape_once(file_of(path)))}
    over = [
        path
        for path, shape in shapes.items()
        if any(end > 1.1 * side for end, side in zip((box_of(path) or ())[2:], shape, strict=True))
    ]
    if len(over) >= max(3, len(shapes) / 4):
        size = " x ".join(map(str, shapes[over[0]]))
        raise UnclearError(
            f"Many boxes of {table} reach far past their images, such as {over[0].name} in {size} pixels. If the "
            "images were resized, scale the boxes too. If they are corners, name the columns xmin, ymin, xmax and ymax."
        )


def _labels(cells: Cells, roles: Roles) -> list[str]:
    names = roles.columns.get("label", [])
    if len(names) == 1:
        return undamaged_labels(cells.column(names[0]), cells.place, roles.notes)
    # Roboflow marks the images that have no class in a column named "Unlabeled".
    flags = {name: cells.names.index(name) for name in names if name != "Unlabeled"}
    return [next((name for name, position in flags.items() if IS_SET[row[position]]), "") for row in cells.rows]


def _split_and_role(cell: Mapping[str, str]) -> tuple[str | None, Role | None]:
    split = cell.get("split", "").lower()
    if split in ROLES_IN_SEARCH:
        return "test", ROLES_IN_SEARCH[split]
    if split and split not in SPLITS:
        raise KSPDError(
            f"The split is {cell['split']!r}. Use train, val or test, or query and gallery. "
            "If that column is not a split, give --column split= with nothing after it."
        )
    flags = [cell[name].lower() for name in ("is_query", "is_gallery") if name in cell]
    if not _FLAGS.keys() >= set(flags):
        raise KSPDError(f"is_query and is_gallery are {' and '.join(map(repr, flags))}. Use true or false.")
    role = _ROLES.get(tuple(_FLAGS[flag] for flag in flags))
    if flags and "split" not in cell:
        return ("test" if role else "train"), role
    return SPLITS.get(split), role


def _sample(cell: Mapping[str, str], meta: Mapping[str, str], box: PixelBox | None, locate: Locator) -> Sample:
    """Return the sample of one row, from its cell for each role."""
    if "\0" in cell["path"]:
        raise KSPDError("The path contains null bytes, so the table is damaged. Save it again.")
    if not cell["path"]:
        raise KSPDError("The row has no path. Fill it in, or delete the row.")
    if cell.get("id") == "":
        raise KSPDError("The row has no id. Fill it in, or delete the column of ids.")
    require_printable("The id", cell.get("id", ""))
    label, (split, role) = as_label(cell["label"]), _split_and_role(cell)
    scene = as_scene(cell.get("scene", ""))
    if not scene and role and cell.get("camera"):
        scene = f"{label} on camera {cell['camera']}"
    file = locate(cell["path"].replace("\\", "/"), [cell.get("split", ""), label or ""])
    return Sample(with_box(file, box), label, split, cell.get("id"), meta, role, scene)


def _meta_columns(cells: Cells, roles: Roles) -> dict[str, str]:
    """Map the keys of `Sample.meta` to their columns. A label with a name such as `breed` stays, for filters."""
    hidden = {*OWN, roles["path"], roles["split"]}
    if not cells.has_header or (roles["path"] != "path" and not roles["label"]):
        hidden.update(roles.columns.get("label", ()))
    columns = {name: name for name in cells.names if name not in hidden}
    if (scene := roles["scene"]) and not in_any_group([scene], SCENE):  # An index knows it only by a usual name.
        columns["scene"] = scene
    return columns


def _samples(cells: Cells, roles: Roles) -> list[Sample]:
    """Return one sample for each image, and check that the rows are consistent with each other."""
    locate = Locator(cells.file, [name.replace("\\", "/") for name in cells.column(str(roles["path"]))])
    roles.notes += filter(None, [locate.note])
    if ids := roles["id"]:
        require_unrounded_ids(cells.column(ids), cells.place)
    labels, meta_columns = _labels(cells, roles), _meta_columns(cells, roles)
    single = {role: names[0] for role, names in roles.columns.items()}
    samples: dict[Path, Sample] = {}
    by_id: dict[str, Path] = {}
    for row, box in _boxes(cells, roles).items():
        values = dict(zip(cells.names, cells.rows[row], strict=True))
        cell = {role: values[name] for role, name in single.items()} | {"label": labels[row]}
        if cells.has_header and cell["path"].lower() == single["path"].lower():  # A concatenated table's header.
            continue
        place = cells.place(row)
        try:
            sample = _sample(cell, {key: values[name] for key, name in meta_columns.items()}, box, locate)
        except KSPDError as error:
            raise KSPDError(f"{place}: {error}") from None
        earlier = samples.setdefault(sample.path, sample)
        if earlier != sample:
            # An image may be listed once as a query and once in the gallery.
            if {earlier.role, sample.role} != {"query", "gallery"} or earlier.label != sample.label:
                raise KSPDError(f"{place} lists {cell['path']} again, with other values. Keep one of the rows.")
            samples[sample.path] = replace(earlier, role="both")
        if sample.id and by_id.setdefault(sample.id, sample.path) != sample.path:
            raise KSPDError(f"{place} repeats the id {sample.id!r}. Give each image its own.")
        if (sample.split is None) != (next(iter(samples.values())).split is None):
            raise KSPDError(f"{place}: some rows have a split and others do not. Give one in every row, or in none.")
    return list(samples.values())


def read_table(table: Path, columns: Mapping[str, str]) -> Dataset:
    """Read a table of images. `columns` has the user's choice for each role, such as {"label": "breed"}."""
    cells = read_cells(table, columns.values())
    if not cells.rows:
        return Dataset(table, [], [])
    roles = find_roles(cells, columns)
    samples = _samples(cells, roles)
    _require_fitting_boxes(table, samples)
    if not any(sample.role for sample in samples):  # Cameras matter only to queries and a gallery.
        roles.columns.pop("camera", None)
    names = list(dict.fromkeys([*cells.names, *{"label"}.intersection(roles.columns)]))
    order = ("path", "label", "split", "id", "scene", "is_query", "is_gallery", "camera", "box")
    used = {role: roles.columns[role] for role in order if role in roles.columns}
    return Dataset(table, samples, classes_of(samples), names, "a table", used, roles.notes)
