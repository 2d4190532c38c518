"""The tables of a folder that `kspd index export` writes. Unlike in other tables, no column's role is guessed."""

import json
from collections.abc import Sequence
from pathlib import Path

from .._errors import KSPDError, require_format
from .._files import box_of, file_of, with_box, write_text
from .sample import SPLITS, ClassTable, Dataset, Sample, as_label, classes_of
from .scenes import scene_in
from .tables import read_cells, read_classes, write_classes, write_table

FORMAT_VERSION = 1
MARKER, IMAGES, CLASSES, EMBEDDINGS = "kspd-export.json", "images.csv", "classes.csv", "embeddings.npz"
_OWN = ("path", "label", "id", "split", "box")
_PREFIX = "meta."  # It goes before the name of an image's column that would be taken for one of those.


def _header_of(column: str) -> str:
    return _PREFIX + column if column.lower() in ("", *_OWN) or column.startswith(_PREFIX) else column


def write_export(folder: Path, samples: Sequence[Sample], classes: ClassTable) -> None:
    """The samples' paths are relative to the folder."""
    own: dict[str, list[str | None]] = {
        "path": [file_of(sample.path).as_posix() for sample in samples],
        "label": [sample.label for sample in samples],
        "id": [sample.id for sample in samples],
    }
    if any(sample.split for sample in samples):
        own["split"] = [sample.split or "train" for sample in samples]
    if any(boxes := [box_of(sample.path) for sample in samples]):
        own["box"] = [" ".join(map(str, box or ())) for box in boxes]
    names = list({name: None for sample in samples for name in sample.meta})
    rows = ([*cells, *map(sample.meta.get, names)] for sample, *cells in zip(samples, *own.values(), strict=True))
    write_table(folder / IMAGES, [*own, *map(_header_of, names)], rows)
    write_classes(folder / CLASSES, classes)
    write_text(folder / MARKER, json.dumps({"format_version": FORMAT_VERSION}))


def export_around(root: Path) -> Path | None:
    """Return the export's folder, if `root` is one, or is its table or its embeddings."""
    folder = root.parent if root.name in (IMAGES, EMBEDDINGS) else root
    if not (folder / MARKER).is_file():
        return None
    try:
        version = json.loads((folder / MARKER).read_bytes())["format_version"]
    except (ValueError, LookupError, TypeError):
        version = None
    require_format(f"The export {folder}", version, FORMAT_VERSION)
    return folder


def classes_in_export(folder: Path) -> ClassTable | None:
    return read_classes(folder / CLASSES, is_exported=True) if (folder / CLASSES).is_file() else None


def read_export(folder: Path) -> Dataset:
    if not (folder / IMAGES).is_file():
        raise KSPDError(f"The export {folder} has lost its {IMAGES}. Restore it, or export again.")
    cells, samples, ids = read_cells(folder / IMAGES, ()), [], set[str]()
    for number, row in enumerate(cells.rows):
        values = dict(zip(cells.names, row, strict=True))
        path, label, id, split, box = (values.pop(name, "") for name in _OWN)
        sides = [int(side) for side in box.split() if side.isdecimal()]
        if not path or id in ids or (split and split not in SPLITS) or (box and len(sides) != 4):
            raise KSPDError(f"{cells.place(number)} lacks a path, repeats an id, or has a bad split or box. Mend it.")
        ids.update(filter(None, [id]))
        meta = {name.removeprefix(_PREFIX): cell for name, cell in values.items() if cell}
        file = with_box(folder / path, (sides[0], sides[1], sides[2], sides[3]) if box else None)
        samples.append(Sample(file, as_label(label), SPLITS.get(split), id or None, meta, scene=scene_in(meta)))
    return Dataset(
        folder, samples, classes_of(samples), cells.names, "an export", class_table=classes_in_export(folder)
    )
