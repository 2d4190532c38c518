"""The one way to read an image: as the picture that a person sees."""

import functools
import io
import os
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from .._errors import KSPDError
from .._files import PixelBox, StrPath, box_of, file_of
from .salvage import mended

ImageSource = StrPath | bytes | BinaryIO | Image.Image

MAX_PIXELS = 250_000_000
_MOST_BYTES_SALVAGED = 2**28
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
# Pillow's limit is global, and below what phones take. Ours is checked before any pixel is decoded.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# An editor's history in a PNG can pass Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)


def _decoded(stream: BinaryIO, min_side: int | None) -> Image.Image:
    with Image.open(stream, formats=_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if min_side is not None and image.format in ("JPEG", "MPO"):  # Of a HEIC file, it would take the thumbnail.
            image.draft(None, (min_side, min_side))
        return _as_seen(_upright(image))


def _decoded_or_salvaged(stream: BinaryIO, min_side: int | None) -> Image.Image:
    stream = stream if stream.seekable() else io.BytesIO(stream.read())
    try:
        return _decoded(stream, min_side)
    except (Image.DecompressionBombError, MemoryError):
        raise
    except Exception:
        stream.seek(0)
        for content in mended(stream.read(_MOST_BYTES_SALVAGED), MAX_PIXELS):
            with suppress(Exception):
                return _decoded(io.BytesIO(content), min_side)
        raise


def _inside(image: Image.Image, box: PixelBox) -> Image.Image:
    left, top, right, bottom = box[0], box[1], min(box[2], image.width), min(box[3], image.height)
    if left >= right or top >= bottom:
        raise KSPDError(f"its box lies outside the {image.width} x {image.height} picture. Give the box in pixels.")
    return image.crop((left, top, right, bottom))


def read_image(source: ImageSource, min_side: int | None = None) -> Image.Image:
    """Upright 8-bit sRGB, with white behind whatever is transparent. A path with a box gives that part.

    With `min_side`, a large JPEG is decoded at 1/2, 1/4 or 1/8 size if its sides stay at least that long.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if not isinstance(source, str | os.PathLike | Image.Image) and not hasattr(source, "read"):
        raise KSPDError(f"An image is a path, bytes, an open file or a PIL image, not {type(source).__name__}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return _as_seen(_upright(source)).copy()
        if not isinstance(source, str | os.PathLike):
            return _decoded_or_salvaged(source, min_side)
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
        with file_of(source).open("rb") as stream:
            if box := box_of(source):
                return _inside(_decoded_or_salvaged(stream, None), box)
            return _decoded_or_salvaged(stream, min_side)
    except KSPDError as error:
        cause = str(error)
    except Image.DecompressionBombError:
        cause = f"it has over {MAX_PIXELS // 10**6} megapixels. Shrink it first."
    except MemoryError:
        cause = "memory ran out while it was decoded. Free some, or shrink the image."
    except FileNotFoundError:
        cause = "there is no such file. Check the path."
    except UnidentifiedImageError:
        cause = "it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image. Convert or replace it."
    except Exception as error:  # Each decoder has exceptions of its own for a damaged file.
        cause = f"{str(error).strip().rstrip('.') or type(error).__name__}. Replace it with a sound copy."
    raise KSPDError(f"Cannot read {name}: {cause}")


def has_more_pixels(content: bytes, limit: float) -> bool:
    """From the file's header alone. It is false for what is no image: `read_image` gives the cause of that."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            return image.width * image.height > limit
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def why_unreadable(source: ImageSource) -> str | None:
    """The message that reading would fail with, found at the smallest size that decodes every byte."""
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
    try:
        parsed = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(parsed).lower():
            return None
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(parsed, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
        return None


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` writes the other tags back, and fails on a camera's malformed one."""
    image.load()
    turn = None
    with suppress(Exception):  # A viewer shows a picture with damaged EXIF as it is stored.
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    if turn is None:
        return image
    turned = image.transpose(turn)
    turned.info = {key: value for key, value in image.info.items() if key in ("icc_profile", "transparency")}
    return turned


def _as_seen(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these to white.
        values = np.asarray(image, dtype=np.float32)
        peak = values.max()
        # A camera puts its 10 or 12 bits into 16 without a word, and they would come out black.
        levels = (255, 1023, 4095) if image.mode.startswith("I;16") else (1.99, 255, 1023, 4095)
        white = int(next((level for level in levels if peak <= level), 65535))
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
            values = white - values
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")
