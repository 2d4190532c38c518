"""Names and identifies files, and writes files and folders so that they are whole or absent."""

import functools
import hashlib
import math
import os
import re
import shutil
import unicodedata
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ._errors import KSPDError

StrPath = str | os.PathLike[str]
PARTIAL = ".partial"  # The suffix of a file or a folder that is still being written.
_DIGEST_LENGTH = 32
# A box in a photograph is named by the file's path with an ending such as `#xywh=10,20,30,40`,
# which is the W3C's media fragment. So each box is an image of its own wherever paths are compared.
BOX_MARK = "#xywh="
_BOX = re.compile(rf"{BOX_MARK}(\d+),(\d+),(\d+),(\d+)$")

PixelBox = tuple[int, int, int, int]
"""Left, top, right and bottom."""


def pixel_box(*sides: float) -> PixelBox:
    """Round a left, top, right and bottom to whole pixels. Raise ValueError unless they span at least two each way."""
    if not math.isfinite(sum(sides)):
        raise ValueError
    left, top, right, bottom = (max(0, round(round(side, 2))) for side in sides)  # Fractions come with six digits.
    if min(right - left, bottom - top) < 2:
        raise ValueError
    return left, top, right, bottom


def with_box(file: Path, box: PixelBox | None) -> Path:
    """Return the path that names this box of a file. `box_of` and `file_of` take it apart."""
    if box is None:
        return file
    left, top, right, bottom = box
    return file.with_name(f"{file.name}{BOX_MARK}{left},{top},{right - left},{bottom - top}")


def box_of(path: StrPath) -> PixelBox | None:
    found = _BOX.search(os.fspath(path))
    if not found:
        return None
    left, top, width, height = map(int, found.groups())
    return left, top, left + width, top + height


def file_of(path: StrPath) -> Path:
    """Return the path without any box."""
    return Path(_BOX.sub("", os.fspath(path)))


def is_address(path: StrPath) -> bool:
    """Return whether it names an index in Milvus. As a `Path`, such an address has lost one of its slashes."""
    return str(path).lower().startswith("milvus:")


def absolute(path: StrPath) -> Path:
    """Return the path absolute and without `..`. Links stay, so that the user recognises it."""
    if not isinstance(path, str | os.PathLike):
        raise KSPDError(f"A path must be a str or a pathlib.Path, not {path!r:.80}.")
    if is_address(path):
        return Path(path)
    return Path(os.path.normpath(Path(path).expanduser().absolute()))


def stamp_of(path: Path) -> str | None:
    """Return a file's size and modification time as text, or None if it cannot be found.

    This is a cheap sign that a file has changed. A copy usually has another stamp too.
    """
    try:
        status = file_of(path).stat()
    except OSError:
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"


def _hash_of(file: Path) -> Any:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256")


@functools.lru_cache(16)
def _hash_of_photograph(file: Path, stamp: str | None) -> Any:
    """Hash a photograph once for all its boxes. `stamp` is only the cache's key."""
    return _hash_of(file)


def digest_of(file: Path | bytes) -> str | None:
    """Return a hash of a file's bytes and of its box, or None if the file cannot be read."""
    if isinstance(file, bytes):
        return hashlib.sha256(file).hexdigest()[:_DIGEST_LENGTH]
    try:
        if box := box_of(file):
            digest = _hash_of_photograph(file_of(file), stamp_of(file)).copy()
            digest.update(repr(box).encode())
        else:
            digest = _hash_of(file)
    except OSError:
        return None
    return digest.hexdigest()[:_DIGEST_LENGTH]


def unicode_forms(text: str) -> list[str]:
    """Return the text and its other spellings in Unicode.

    macOS stores `é` as two characters where other systems store one.
    """
    forms = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    return list(dict.fromkeys(forms))


def as_on_disk(path: Path) -> Path:
    """Return the path with each name in whichever of its `unicode_forms` exists, if any does."""
    if str(path).isascii() or os.path.lexists(path) or path.parent == path:
        return path
    parent = as_on_disk(path.parent)
    for name in unicode_forms(path.name):
        if os.path.lexists(parent / name):
            return parent / name
    return parent / path.name


def checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while block := stream.read(2**22):
            value = zlib.crc32(block, value)
    return value


def shipped(folder: str) -> dict[str, Path]:
    """Return the TOML files that come with the library in `recipes` or `indexes`, by name."""
    package = Path(__file__).parent
    # A wheel has the folder inside the package, and a checkout has it beside the package.
    root = package / folder if (package / folder).is_dir() else package.parent / folder
    return {path.stem: path for path in sorted(root.glob("*.toml"))}


def require_unused(path: Path, remedy: str = "") -> None:
    """Raise if an output folder would overwrite something, or cannot be created.

    `remedy` continues the message's last sentence, as in ", or add --resume".
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise KSPDError(f"{path} is already in use by earlier files. Nothing was changed. Choose another name{remedy}.")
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
    """Force a file, or every file in a folder, onto the disk."""
    files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path at which to write a file or a folder.

    It is renamed to `target` if the block succeeds, and deleted otherwise.
    """
    target = absolute(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        _flush(partial)
        if partial.is_dir() and target.is_dir():
            # Windows will not rename over a folder. This fails unless the folder is empty.
            target.rmdir()
        partial.replace(target)
    finally:
        delete(partial)


def write_text(target: Path, text: str) -> None:
    with atomically(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace")
