"""Files whose pixels are all there, though something around them is wrong: metadata, or a missing end."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from PIL import Image

_PNG = b"\x89PNG\r\n\x1a\n"
_OF_PIXELS, _OF_LOOKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT"), (b"eXIf", b"iCCP")
_JPEG_END, _SCAN, _EXIF, _PROFILE = b"\xff\xd9", 0xDA, 0xE1, 0xE2
_BETWEEN_SCANS = (0xC4, 0xDA, 0xDB, 0xDD)
_ADOBE, _COMMENT = 0xEE, 0xFE
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_FILLERS = b"\x00" * 4096, b"\xa7\x5b" * 2048


def _png_with(content: bytes, kinds: tuple[bytes, ...]) -> bytes:
    """Only the chunks of these kinds, and an end. Pixels with a wrong checksum end the file, and so fail."""
    kept, at = [_PNG], len(_PNG)
    while at + 12 <= len(content):
        size, kind = struct.unpack_from(">I4s", content, at)
        chunk, at = content[at : at + size + 12], at + size + 12
        is_sound = struct.pack(">I", zlib.crc32(chunk[4:-4])) == chunk[-4:]
        if kind == b"IEND" or (kind in _OF_PIXELS and not is_sound):
            break
        if kind in kinds and is_sound:
            kept.append(chunk)
    return b"".join([*kept, b"\0\0\0\0IEND\xaeB`\x82"])


def _jpeg_with(content: bytes, metadata: tuple[int, ...]) -> bytes:
    """Up to the end of the last scan, with only these kinds of metadata."""
    kept, at, in_scans = [content[:2]], 2, False
    while marker := _MARKER.search(content, at):
        start, kind = marker.start(), marker[0][1]
        if in_scans:
            kept.append(content[at:start])
            if kind not in _BETWEEN_SCANS:
                return b"".join(kept)
        at = start + 2 + int.from_bytes(content[start + 2 : start + 4], "big")
        if kind in (*metadata, _ADOBE) or not (kind >= 0xE0 or kind == _COMMENT):
            kept.append(content[start:at])
        in_scans |= kind == _SCAN
    return b"".join([*kept, content[at:]])


def _has_all_pixels(jpeg: bytes, most_pixels: int) -> bool:
    """Where data is missing the decoder takes whatever follows, so two different endings give two pictures."""
    try:
        first, second = (Image.open(io.BytesIO(jpeg + end + _JPEG_END), formats=["JPEG"]) for end in _FILLERS)
        return first.width * first.height <= most_pixels and first.tobytes() == second.tobytes()
    except Exception:
        return False


def mended(content: bytes, most_pixels: int) -> Iterator[bytes]:
    """Files to try in its place: first with its orientation and colours, then with the pixels alone."""
    if content.startswith(_PNG):
        yield _png_with(content, _OF_PIXELS + _OF_LOOKS)
        yield _png_with(content, _OF_PIXELS)
    elif content.startswith(b"\xff\xd8") and _has_all_pixels(_jpeg_with(content, ()), most_pixels):
        for metadata in ((_EXIF, _PROFILE), (_EXIF,), ()):
            yield _jpeg_with(content, metadata) + _JPEG_END
