"""Writing files and folders so that they are either whole or absent."""

import hashlib
import io
import os
import re
import shutil
import unicodedata
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._errors import KSPDError

StrPath = str | os.PathLike[str]
PARTIAL = ".partial"
# A part of a photograph goes by its file's path with this ending, the W3C's media fragment. So it has an identity
# of its own wherever images are told apart by path.
BOX_MARK = "#xywh="
_BOX = re.compile(rf"{BOX_MARK}(\d+),(\d+),(\d+),(\d+)$")

PixelBox = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def with_box(file: Path, box: PixelBox | None) -> Path:
    if box is None:
        return file
    left, top, right, bottom = box
    return file.with_name(f"{file.name}{BOX_MARK}{left},{top},{right - left},{bottom - top}")


def box_of(path: StrPath) -> PixelBox | None:
    if not (found := _BOX.search(os.fspath(path))):
        return None
    left, top, width, height = map(int, found.groups())
    return left, top, left + width, top + height


def file_of(path: StrPath) -> Path:
    """The path without any box."""
    return Path(_BOX.sub("", os.fspath(path)))


def absolute(path: StrPath) -> Path:
    """Absolute and without `..`, but with links kept, so that paths read as the user knows them."""
    if not isinstance(path, str | os.PathLike):
        raise KSPDError(f"A path is a str or a pathlib.Path, not {path!r:.80}.")
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def stamp_of(path: Path) -> str | None:
    """Changes whenever the file does, and also when it is copied."""
    try:
        status = file_of(path).stat()
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"


def digest_of(file: Path | bytes) -> str | None:
    """The same for files with the same bytes, and the same box."""
    try:
        with io.BytesIO(file) if isinstance(file, bytes) else file_of(file).open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256")
    except OSError:
        return None
    if not isinstance(file, bytes) and (box := box_of(file)):
        digest.update(repr(box).encode())
    return digest.hexdigest()[:32]


def unicode_forms(text: str) -> list[str]:
    """The text, and its other spellings: macOS stores `é` as two characters where other systems store one."""
    return list(dict.fromkeys([text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]))


def as_on_disk(path: Path) -> Path:
    """The path with each part in the spelling of `unicode_forms` that exists, if one does."""
    if str(path).isascii() or os.path.lexists(path) or path.parent == path:
        return path
    parent = as_on_disk(path.parent)
    return next(filter(os.path.lexists, (parent / name for name in unicode_forms(path.name))), parent / path.name)


def checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            value = zlib.crc32(block, value)
    return value


def unguarded_state(file: Path) -> object:
    """Changes when someone writes to an SQLite file that this process can only read, and so cannot lock."""
    return None if os.access(file.parent, os.W_OK) else (stamp_of(file), stamp_of(file.with_name(f"{file.name}-wal")))


def sqlite_uri(file: Path) -> str:
    """A reader of a write-ahead log creates files beside it, unless it is told that nothing can write there."""
    read_only = not os.access(file.parent, os.W_OK) and not file.with_name(f"{file.name}-wal").exists()
    return file.absolute().as_uri() + ("?immutable=1" if read_only else "")


def shipped(folder: str) -> dict[str, Path]:
    """The TOML files of `recipes` or `indexes`, by name. A wheel holds them inside the package."""
    package = Path(__file__).parent
    root = package / folder if (package / folder).is_dir() else package.parent / folder
    return {path.stem: path for path in sorted(root.glob("*.toml"))}


def require_unused(path: Path, remedy: str = "") -> None:
    """Refuse an output that would overwrite something, or that cannot be made."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise KSPDError(f"{path} is already in use, and nothing was changed. Choose another name{remedy}.")
    require_writable(path)


def require_new_file(path: Path) -> None:
    if path.exists():
        raise KSPDError(f"{path} already exists, and nothing was changed. Choose another name, or delete it.")
    require_writable(path)


def require_writable(path: Path) -> None:
    parent = next(parent for parent in absolute(path).parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise KSPDError(f"Cannot write {path}: {parent} is not a folder that you may write in.")


def _flush(path: Path) -> None:
    for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """A path at which to write a file or a folder. It becomes `target` if the block succeeds."""
    target = absolute(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        _flush(partial)
        if partial.is_dir() and target.is_dir():
            target.rmdir()  # Only an empty folder gives way; Windows will not rename over it.
        partial.replace(target)
    finally:
        delete(partial)


def write_text(target: Path, text: str) -> None:
    with atomically(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
