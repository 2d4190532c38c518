"""Repairs PNG and JPEG files that have all their pixels, but damaged metadata or no end marker."""

import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from PIL import Image

_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_CHUNK_OVERHEAD = 12  # A chunk's length, type and checksum take four bytes each.
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_ORIENTATION_AND_COLOUR_CHUNKS = (b"eXIf", b"iCCP")

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
# A JPEG segment begins with a marker: the byte 0xFF, and then one of these.
_START_OF_SCAN = 0xDA
_BETWEEN_SCANS = (0xC4, 0xDA, 0xDB, 0xDD)  # Coding tables, the next scan, the restart interval.
_FIRST_METADATA = 0xE0  # The markers from here on are application data and comments.
_EXIF = 0xE1
_COLOUR_PROFILE = 0xE2
_ADOBE = 0xEE  # This segment says how the channels are coded, so it is always kept.
# Within a scan, 0xFF may be followed by a zero, a restart marker or padding. None begins a segment.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_FILLERS = b"\x00" * 4096, b"\xa7\x5b" * 2048

Opener = Callable[[BinaryIO], Image.Image]


def _png_with(content: bytes, kinds: tuple[bytes, ...]) -> bytes:
    """Return a PNG file with only the intact chunks of these kinds, and an end marker.

    A pixel chunk with a wrong checksum ends the file early, so that decoding fails.
    """
    kept = [_PNG_START]
    offset = len(_PNG_START)
    while offset + _CHUNK_OVERHEAD <= len(content):
        size, kind = struct.unpack_from(">I4s", content, offset)
        chunk = content[offset : offset + size + _CHUNK_OVERHEAD]
        offset += size + _CHUNK_OVERHEAD
        is_intact = struct.pack(">I", zlib.crc32(chunk[4:-4])) == chunk[-4:]
        if kind == b"IEND" or (kind in _PIXEL_CHUNKS and not is_intact):
            break
        if kind in kinds and is_intact:
            kept.append(chunk)
    return b"".join([*kept, _PNG_END])


def _jpeg_with(content: bytes, metadata: tuple[int, ...]) -> bytes:
    """Return a JPEG file up to the end of its last scan, with only these kinds of metadata."""
    offset = len(_JPEG_START)
    kept = [content[:offset]]
    in_scans = False
    while marker := _MARKER.search(content, offset):
        start = marker.start()
        kind = marker.group()[1]
        if in_scans:
            kept.append(content[offset:start])  # The compressed pixels run up to this marker.
            if kind not in _BETWEEN_SCANS:
                return b"".join(kept)
        length = int.from_bytes(content[start + 2 : start + 4], "big")
        offset = start + 2 + length
        if kind < _FIRST_METADATA or kind == _ADOBE or kind in metadata:
            kept.append(content[start:offset])
        if kind == _START_OF_SCAN:
            in_scans = True
    return b"".join([*kept, content[offset:]])


def _has_all_pixels(jpeg: bytes, open_image: Opener) -> bool:
    """Return whether a JPEG file with no end marker is complete.

    Where data is missing, the decoder reads whatever follows. So an incomplete file decodes to
    two different pictures when it is given two different endings.
    """
    try:
        files = (io.BytesIO(jpeg + filler + _JPEG_END) for filler in _FILLERS)
        first, second = map(open_image, files)
        return first.tobytes() == second.tobytes()
    except (Image.DecompressionBombError, MemoryError):
        raise
    except Exception:
        return False


def mended(content: bytes, open_image: Opener) -> Iterator[bytes]:
    """Yield repaired versions of a file that failed to decode, for the caller to try in turn.

    The first keeps the orientation and the colour profile, and the last only the pixels.
    Nothing is decoded except through `open_image`, which has the caller's limit on pixels.
    """
    if content.startswith(_PNG_START):
        yield _png_with(content, _PIXEL_CHUNKS + _ORIENTATION_AND_COLOUR_CHUNKS)
        yield _png_with(content, _PIXEL_CHUNKS)
    elif content.startswith(_JPEG_START) and _has_all_pixels(_jpeg_with(content, ()), open_image):
        for metadata in ((_EXIF, _COLOUR_PROFILE), (_EXIF,), ()):
            yield _jpeg_with(content, metadata) + _JPEG_END
