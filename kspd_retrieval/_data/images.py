"""Reads an image as a viewer would show it. Every image in the library is read here."""

import functools
import io
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from .._errors import KSPDError
from .._files import PixelBox, StrPath, box_of, file_of, stamp_of
from .salvage import mended

MAX_PIXELS = 250_000_000
ALPHA = "kspd alpha"  # The key of `Image.info` under which a picture that was read keeps its transparency.
_MAX_SALVAGED_BYTES = 2**28
EXTENSIONS = frozenset(
    (
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".webp",
        ".tif",
        ".tiff",
        ".bmp",
        ".gif",
        ".avif",
        ".heic",
        ".heif",
    )
)
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")
# For each value of the EXIF orientation tag, the operation that makes the picture upright.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()
# Pillow's own limit is global, and lower than the size of some phones' photographs.
# `_opened` checks our limit before any pixel is decoded.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# The editing history that some programs store in a PNG can exceed Pillow's limit of 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)


class TooManyPixelsError(KSPDError):
    """An image is over the limit that it was read with. None of its pixels were decoded."""


@dataclass(frozen=True)
class Region:
    """A box in a picture that is already decoded. It is cut out only when it is read."""

    picture: Image.Image
    box: PixelBox


ImageSource = StrPath | bytes | BinaryIO | Image.Image | Region


def _opened(stream: BinaryIO, max_pixels: float) -> Image.Image:
    """Read a file's header. Whatever is decoded passes through here, repaired files too."""
    image = Image.open(stream, formats=_FORMATS)
    if image.width * image.height > max_pixels:
        raise Image.DecompressionBombError
    return image


def _decoded(stream: BinaryIO, min_side: int | None, max_pixels: float) -> Image.Image:
    with _opened(stream, max_pixels) as image:
        # Only JPEG is drafted. The draft of a HEIC file would be its thumbnail.
        if min_side is not None and image.format in ("JPEG", "MPO"):
            image.draft(None, (min_side, min_side))
        return _as_seen(_upright(image))


def _decoded_or_salvaged(stream: BinaryIO, min_side: int | None, max_pixels: float) -> Image.Image:
    if not stream.seekable():
        stream = io.BytesIO(stream.read())
    try:
        return _decoded(stream, min_side, max_pixels)
    except (Image.DecompressionBombError, MemoryError):
        raise
    except Exception:
        stream.seek(0)
        for content in mended(stream.read(_MAX_SALVAGED_BYTES), functools.partial(_opened, max_pixels=max_pixels)):
            try:
                return _decoded(io.BytesIO(content), min_side, max_pixels)
            except (Image.DecompressionBombError, MemoryError):
                raise
            except Exception:
                continue
        raise


def _cropped(image: Image.Image, box: PixelBox) -> Image.Image:
    left, top, right, bottom = box
    right = min(right, image.width)
    bottom = min(bottom, image.height)
    if left >= right or top >= bottom:
        size = f"{image.width} x {image.height}"
        raise KSPDError(f"its box lies outside the {size} picture. Give the box in pixels.")
    return image.crop((left, top, right, bottom))


def read_image(source: ImageSource, min_side: int | None = None, max_pixels: float = MAX_PIXELS) -> Image.Image:
    """Return an image upright, in 8-bit sRGB, and with white behind whatever is transparent.

    Args:
        source: A path, bytes, an open file or a PIL image. A path that ends in a box (see
            `with_box`) is cropped to that box.
        min_side: If given, a large JPEG is decoded faster, at 1/2, 1/4 or 1/8 of its size, as
            long as both of its sides keep at least this many pixels.
        max_pixels: A larger image raises a `TooManyPixelsError`.

    Raises:
        KSPDError: If the image cannot be read. The message names the file and the cause.
    """
    if isinstance(source, Region):
        return source.picture.crop(source.box)
    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if not isinstance(source, str | os.PathLike | Image.Image) and not hasattr(source, "read"):
        kind = type(source).__name__
        raise KSPDError(f"An image must be a path, bytes, an open file or a PIL image, not {kind}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _as_seen(_upright(source)).copy()
        if not isinstance(source, str | os.PathLike):
            return _decoded_or_salvaged(source, min_side, max_pixels)
        # We open the file ourselves. Given a path, Pillow maps an uncompressed TIFF into memory,
        # and then scrambles the pixels if its orientation tag rotates it.
        with file_of(source).open("rb") as stream:
            if box := box_of(source):
                return _cropped(_decoded_or_salvaged(stream, None, max_pixels), box)
            return _decoded_or_salvaged(stream, min_side, max_pixels)
    except KSPDError as error:
        cause = str(error)
    except Image.DecompressionBombError:
        message = f"Cannot read {name}: it has over {max_pixels / 10**6:g} megapixels. Shrink it first."
        raise TooManyPixelsError(message) from None
    except MemoryError:
        cause = "memory ran out while it was decoded. Free some, or shrink the image."
    except FileNotFoundError:
        cause = "there is no such file. Check the path."
    except UnidentifiedImageError:
        cause = "it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image. Convert or replace it."
    except Exception as error:  # Each decoder has exceptions of its own for a damaged file.
        reason = str(error).strip().rstrip(".") or type(error).__name__
        cause = f"{reason}. Replace it with an undamaged copy."
    raise KSPDError(f"Cannot read {name}: {cause}")


class Photographs:
    """Keeps the photographs that were last cut into boxes, so that each is decoded once for all its boxes."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._decoded: dict[tuple[Path, str | None], Future[Image.Image]] = {}

    def cut(self, source: ImageSource) -> ImageSource:
        """Return the crop for a path that ends in a box, and any other source unchanged."""
        if not isinstance(source, Path) or not (box := box_of(source)):
            return source
        key = file_of(source), stamp_of(source)
        own: Future[Image.Image] = Future()
        with self._lock:
            decoded = self._decoded.setdefault(key, own)
            if len(self._decoded) > self._most:
                del self._decoded[next(iter(self._decoded))]
        if decoded is own:
            try:
                own.set_result(read_image(file_of(source)))
            except BaseException as error:  # Other threads are waiting for it.
                own.set_exception(error)
        try:
            return _cropped(decoded.result(), box)
        except KSPDError:
            return source  # Reading it fails again, with a message that names the box.


def suffix_of(content: bytes) -> str:
    """Return the usual ending of a file name for an image that `read_image` can read."""
    try:
        with _opened(io.BytesIO(content), MAX_PIXELS) as image:
            kind = str(image.format).lower()
    except Exception:  # It needs repair, and only these two kinds get that.
        kind = "png" if content.startswith(b"\x89PNG") else "jpeg"
    return ".jpg" if kind in ("jpeg", "mpo") else f".{kind}"  # Some cameras write MPO: a JPEG with extra frames.


def shape_of(source: Path | bytes) -> tuple[int, int] | None:
    """Return the width and height of an upright image or of its box, without decoding it. None means unreadable."""
    with (
        suppress(Exception),
        io.BytesIO(source) if isinstance(source, bytes) else file_of(source).open("rb") as stream,
        _opened(stream, MAX_PIXELS) as image,
    ):
        width, height = image.size
        with suppress(Exception):
            # Pillow has already turned the size of a TIFF.
            if image.format != "TIFF" and Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
                width, height = height, width
        left, top, right, bottom = (isinstance(source, Path) and box_of(source)) or (0, 0, width, height)
        if left < width and top < height:
            return min(right, width) - left, min(bottom, height) - top
    return None


def read_in_frame(source: ImageSource, min_side: int) -> tuple[Image.Image, PixelBox]:
    """Like `read_image`, but also return what the picture covers of the whole upright image, in that one's pixels."""
    source = bytes(source) if isinstance(source, bytearray | memoryview) else source
    picture = read_image(source, min_side)
    left, top, size = 0, 0, picture.size
    if isinstance(source, Region):
        left, top, _, _ = source.box
    elif isinstance(source, str | os.PathLike) and (box := box_of(source)):
        left, top, _, _ = box
    elif isinstance(source, str | os.PathLike | bytes):  # A JPEG may have been decoded at a smaller size.
        size = shape_of(source if isinstance(source, bytes) else Path(source)) or size
    return picture, (left, top, left + size[0], top + size[1])


class Taken(NamedTuple):
    """Which camera took a photograph, and when by its own clock."""

    camera: str
    seconds: float


def when_taken(file: Path) -> Taken | None:
    """Read that from a file's EXIF, without decoding it. Return None if the time is missing or malformed."""
    tags = ExifTags.Base
    with suppress(Exception), file.open("rb") as stream, _opened(stream, MAX_PIXELS) as image:
        exif = Image.Image.getexif(image)  # A PNG's own method would decode it.
        details = exif.get_ifd(ExifTags.IFD.Exif)
        written = str(details.get(tags.DateTimeOriginal) or exif[tags.DateTimeOriginal]).strip("\0 ")
        taken = datetime.strptime(written, "%Y:%m:%d %H:%M:%S").replace(tzinfo=UTC)
        return Taken(f"{exif.get(tags.Model)} {details.get(tags.BodySerialNumber)}", taken.timestamp())
    return None


def why_unreadable(source: ImageSource) -> str | None:
    """Return the message with which `read_image` would fail, or None if the image can be read.

    For speed, a JPEG is decoded at its smallest size. That still reads every byte.
    """
    try:
        read_image(source, min_side=1)
    except KSPDError as error:
        return str(error)
    return None


def thumbnail(source: ImageSource, side: int) -> Image.Image:
    image = read_image(source, min_side=side)
    image.thumbnail((side, side))
    return image


@functools.lru_cache(32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the conversion from an ICC profile to sRGB, or None if there is nothing to apply."""
    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(parsed).lower():
            return None
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(parsed, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        return None


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation.

    `ImageOps.exif_transpose` is not used: it writes the other tags back, and so fails if a camera
    wrote a malformed one.
    """
    image.load()
    turn = None
    with suppress(Exception):  # A viewer shows a picture with damaged EXIF as it is stored.
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if turn is None:
        return image
    turned = image.transpose(turn)
    kept = ("icc_profile", "transparency")
    turned.info = {key: value for key, value in image.info.items() if key in kept}
    return turned


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a greyscale image of wide integers or floats. `convert` would clip it to white."""
    values = np.asarray(image, dtype=np.float32)
    peak = values.max()
    # A camera may store 10 or 12 bits in a 16-bit file without saying so, and the picture would
    # come out black. So white is the lowest of the usual levels that the brightest pixel fits in.
    levels: tuple[float, ...] = (255, 1023, 4095)
    if not image.mode.startswith("I;16"):
        levels = (1.99, *levels)  # Values from 0 to 1 may overshoot. `int` makes this level 1.
    white = int(min((level for level in levels if peak <= level), default=65535))
    tiff_tags = getattr(image, "tag_v2", {})
    zero_is_white = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if zero_is_white:
        values = white - values
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _as_seen(image: Image.Image) -> Image.Image:
    """Convert to 8-bit sRGB on a white background."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    transparent = image.convert("RGBA") if image.has_transparency_data else None
    if transparent:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), transparent).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        image = transform.apply(image)
    if transparent:
        image.info[ALPHA] = transparent.getchannel("A")
    return image if image.mode == "RGB" else image.convert("RGB")
