"""Finds the image files that a list names, even without their extension or folder, or by another machine's paths."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..._errors import KSPDError
from ..._files import absolute, as_on_disk
from ..sample import part_in
from ..walking import images_within

_NAMES_TRIED, _SEARCH_DEPTH = 50, 3
_FOREIGN = re.compile(r"/|\w+:/|\.\./")  # Such a path may have been right on another machine.


def _path_in(folder: Path, name: str) -> Path:
    if name.startswith("../"):
        folder = folder.resolve()  # If the folder is a link, `..` is the parent of its target.
    return as_on_disk(absolute(folder / name))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A cell of prose can be too long for a file name.
        return False


def _shared_ending(name: str, path: Path) -> int:
    """Count the last components that both have. The name may lack the extension."""
    pairs = zip(reversed(name.split("/")[:-1]), reversed(path.parent.parts), strict=False)
    return 1 + next((n for n, (one, other) in enumerate([*pairs, (0, 1)]) if one != other))


class Locator:
    """Turns a name in the list `table`, with forward slashes, into the path of a file.

    Names are relative to the list's folder. If none of a sample of the `names` exists there, the folder above is
    tried. If that fails too, files are looked up by name below `root`, which is the list's folder by default.

    Attributes:
        note: A warning, if another machine's paths were replaced.
    """

    def __init__(self, table: Path, names: Sequence[str], root: Path | None = None) -> None:
        self._table, self._folder, self._root = table, table.parent, root or table.parent
        self._found: dict[str, list[Path]] = {}
        self.note: str | None = None
        tried = [name for name in names[:: max(1, len(names) // _NAMES_TRIED)] if name and "\0" not in name]
        if any(_is_file(_path_in(self._folder, name)) for name in tried):
            return
        # Some datasets keep their lists in a folder of their own, beside the images' folder.
        if any(_is_file(_path_in(self._folder.parent, name)) for name in tried if "/" in name):
            self._folder = self._folder.parent
        else:
            self._search(set(names))

    def _search(self, names: set[str]) -> None:
        by_name = defaultdict(list)
        for path in images_within(self._root, _SEARCH_DEPTH):
            by_name[path.name].append(path)
            by_name[path.stem].append(path)
        claims: dict[Path, list[tuple[int, str]]] = defaultdict(list)
        for name in names:
            endings = {path: _shared_ending(name, path) for path in by_name[name.rpartition("/")[2]]}
            needed = max(endings.values(), default=0) if _FOREIGN.match(name) else len(Path(name).parts)
            self._found[name] = [path for path, length in endings.items() if length >= needed]
            for path in self._found[name]:
                claims[path].append((endings[path], name))

        # Another machine's `cat/1.jpg` and `dog/1.jpg` cannot both be the `1.jpg` here.
        foreign = sorted(filter(_FOREIGN.match, names))
        for name in foreign:
            rivals = {path: [n for n, other in claims[path] if other != name] for path in self._found[name]}
            self._found[name] = [p for p, lengths in rivals.items() if _shared_ending(name, p) > max([0, *lengths])]
        moved = [name for name in foreign if self._found[name]]
        if 2 * len(moved) > len(foreign):
            example = f"{moved[0]} as {self._found[moved[0]][0]}"
            self.note = f"The paths in {self._table} are from another place. Its files were found by name: {example}."
        else:  # A few namesakes prove nothing. The files may be on a disk that is not mounted.
            self._found |= {name: [] for name in moved}

    def __call__(self, name: str, hints: Sequence[str] = ()) -> Path:
        """Of several files that fit, take the one in a folder named after a hint, or after the list's split."""
        found = self._found.get(name, [])
        for hint in filter(None, [*hints, part_in(self._table.stem)] if len(found) > 1 else ()):
            found = [path for path in found if self._is_in_folder_named(path, hint.lower())] or found
        if len(found) > 1:
            first, second = (path.relative_to(self._root) for path in found[:2])
            raise KSPDError(f"In {self._table}, {name!r} could be {first} or {second}. Write the whole path.")
        return found[0] if found else _path_in(self._folder, name)

    def _is_in_folder_named(self, path: Path, hint: str) -> bool:
        return any(hint in (folder.lower(), part_in(folder)) for folder in path.relative_to(self._root).parent.parts)
