"""The one way to read an image: as the picture that a person sees."""

import functools
import io
import os
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from .._errors import KSPDError
from .._files import StrPath

ImageSource = StrPath | bytes | BinaryIO | Image.Image

MAX_PIXELS = 250_000_000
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

pillow_heif.register_heif_opener()
# Pillow's limit is global, and below what phones take. Ours is checked before any pixel is decoded.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
# An editor's history in a PNG can pass Pillow's 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**24)


def read_image(source: ImageSource, min_side: int | None = None) -> Image.Image:
    """Upright 8-bit sRGB, with white behind whatever is transparent.

    With `min_side`, a large JPEG is decoded at 1/2, 1/4 or 1/8 size if its sides stay at least that long.
    """
    if isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    if not isinstance(source, str | os.PathLike | Image.Image) and not hasattr(source, "read"):
        raise KSPDError(f"An image is a path, bytes, an open file or a PIL image, not {type(source).__name__}.")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    too_large = f"it has over {MAX_PIXELS // 10**6} megapixels. Shrink it first."
    try:
        if isinstance(source, Image.Image):
            return _as_seen(_upright(source)).copy()
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
        opened = Path(source).open("rb") if isinstance(source, str | os.PathLike) else nullcontext(source)  # noqa: SIM115
        with opened as stream, Image.open(stream, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if min_side is not None:
                image.draft(None, (min_side, min_side))
            return _as_seen(_upright(image))
    except Image.DecompressionBombError:
        cause = too_large
    except FileNotFoundError:
        cause = "there is no such file. Check the path."
    except UnidentifiedImageError:
        cause = "it is not a JPEG, PNG, WebP, TIFF, BMP, GIF, AVIF or HEIC image. Convert or replace it."
    except Exception as error:  # Each decoder has exceptions of its own for a damaged file.
        cause = f"{str(error).strip().rstrip('.')}. Replace it with a sound copy."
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
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is None:
        return image
    turned = image.transpose(turn)
    turned.info = {key: value for key, value in image.info.items() if key in ("icc_profile", "transparency")}
    return turned


def _as_seen(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these to white.
        values = np.asarray(image, dtype=np.float32)
        peak = values.max()
        white = 65535 if image.mode.startswith("I;16") or peak > 255 else 1 if peak < 2 else 255
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:  # Zero is white.
            values = white - values
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK") and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")
