"""Finds the image files that a table lists, even if it leaves out their extension or folder."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..._errors import KSPDError
from ..._files import absolute, as_on_disk
from ..sample import part_in
from ..walking import images_within

_NAMES_TRIED = 50
_SEARCH_DEPTH = 3


def _path_in(folder: Path, name: str) -> Path:
    if name.startswith("../"):
        folder = folder.resolve()  # If the folder is a link, `..` is the parent of its target.
    return as_on_disk(absolute(folder / name))


def _contains_any(folder: Path, names: list[str]) -> bool:
    return any(_is_file(_path_in(folder, name)) for name in names)


class Locator:
    """Turns a cell of a table's path column into the path of a file.

    Paths are relative to the table's folder. If none of a sample of the `names` exists there, the
    folder above is tried. If that fails too, files are looked up by name in the folders below.
    """

    def __init__(self, table: Path, names: Sequence[str]) -> None:
        self._table = table
        self._folder = table.parent
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        step = max(1, len(names) // _NAMES_TRIED)
        tried = [name for name in names[::step] if name and "\0" not in name]
        if _contains_any(self._folder, tried):
            return
        # Some datasets keep their lists in a folder of their own, beside the images' folder.
        if _contains_any(self._folder.parent, [name for name in tried if "/" in name]):
            self._folder = self._folder.parent
        elif not all(Path(name).is_absolute() for name in tried):
            for path in images_within(self._folder, _SEARCH_DEPTH):
                self._by_name[path.name].append(path)
                self._by_name[path.stem].append(path)

    def __call__(self, name: str, hints: Sequence[str]) -> Path:
        """Return the file that `name` stands for.

        If several files fit, it prefers one in a folder that is named after one of the `hints`, or
        after the split in the table's own name. It raises if that still leaves several.
        """
        ending = f"/{name.removeprefix('./')}"
        namesakes = self._by_name.get(name.rpartition("/")[2], ())
        found = [path for path in namesakes if _ends_with(path, ending)]
        if len(found) > 1:
            for hint in filter(None, [*hints, part_in(self._table.stem)]):
                if hinted := [path for path in found if self._is_in_folder_named(path, hint)]:
                    found = hinted
        if len(found) > 1:
            first, second = (path.relative_to(self._folder) for path in found[:2])
            raise KSPDError(f"In {self._table}, {name!r} could be {first} or {second}. Write the whole path.")
        return found[0] if found else _path_in(self._folder, name)

    def _is_in_folder_named(self, path: Path, hint: str) -> bool:
        folders = path.relative_to(self._folder).parent.parts
        return any(hint.lower() in (folder.lower(), part_in(folder)) for folder in folders)


def _ends_with(path: Path, ending: str) -> bool:
    """Return whether the path has this ending, with or without its extension."""
    return path.as_posix().endswith((ending, ending + path.suffix))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A cell of prose can be too long for a file name.
        return False
