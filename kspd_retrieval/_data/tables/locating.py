"""Finding the files of a table that names them loosely: with no extension, or with no folder."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..._errors import KSPDError
from ..._files import absolute, as_on_disk
from ..sample import part_in
from ..walking import images_within

_TRIED, _DEEPEST = 50, 3


def _from(folder: Path, name: str) -> Path:
    start = folder.resolve() if name.startswith("../") else folder  # Up from a link's target.
    return as_on_disk(absolute(start / name))


class Locator:
    """A path is relative to the table. Only if none of a sample is found there are the files looked for."""

    def __init__(self, table: Path, names: Sequence[str]) -> None:
        self._table, self._folder = table, table.parent
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        tried = [name for name in names[:: max(1, len(names) // _TRIED)] if name and "\0" not in name]

        def are_in(folder: Path, names: list[str]) -> bool:
            return any(_is_file(_from(folder, name)) for name in names)

        if are_in(self._folder, tried):
            return
        if are_in(self._folder.parent, [name for name in tried if "/" in name]):  # Lists have a folder of their own.
            self._folder = self._folder.parent
        elif not all(Path(name).is_absolute() for name in tried):
            for path in images_within(self._folder, _DEEPEST):
                self._by_name[path.name].append(path)
                self._by_name[path.stem].append(path)

    def __call__(self, name: str, hints: Sequence[str]) -> Path:
        """Of several files, it takes the one in a folder that is named after a hint, or after the table's split."""
        ending = f"/{name.removeprefix('./')}"
        found = [
            path
            for path in self._by_name.get(name.rpartition("/")[2], ())
            if path.as_posix().endswith((ending, ending + path.suffix))
        ]
        for hint in filter(None, [*hints, part_in(self._table.stem)]) if len(found) > 1 else ():
            folders = (path.relative_to(self._folder).parent.parts for path in found)
            hinted = [path for path, parts in zip(found, folders, strict=True) if _suits(parts, hint)]
            found = hinted or found
        if len(found) > 1:
            first, second = (path.relative_to(self._folder) for path in found[:2])
            raise KSPDError(f"In {self._table}, {name!r} could be {first} or {second}. Write the whole path.")
        return found[0] if found else _from(self._folder, name)


def _suits(folders: Sequence[str], hint: str) -> bool:
    return any(hint.lower() in (folder.lower(), part_in(folder)) for folder in folders)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # A cell of prose is too long for a name.
        return False
