import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import skimage.data
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

import kspd_retrieval as kr
from kspd_retrieval._data import TooManyPixelsError, View, read_image, why_unreadable
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner
from tests.photographs import picture


def odd_forms(folder):
    """Pairs of files: an odd form, and the same picture saved plainly."""
    colour = Image.fromarray(skimage.data.chelsea())
    grey, palette = colour.convert("L"), colour.quantize()
    alpha = Image.new("L", colour.size, 255)
    alpha.paste(0, (0, 0, 150, 300))
    on_white = Image.composite(colour, Image.new("RGB", colour.size, "white"), alpha)
    turned = Image.Exif()
    turned[0x0112] = 6
    sideways = colour.transpose(Image.Transpose.ROTATE_90)
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", " " * 2**21, zip=True)
    deep, glaring = np.asarray(grey).astype(np.uint16) * 257, np.asarray(grey, np.float32) / 255
    glaring[0, 0] = 1.01
    forms = {
        "turned-grey.tiff": (sideways.convert("L"), {"exif": turned, "quality": None}, grey),
        "float.tiff": (Image.fromarray(glaring), {"quality": None}, grey),
        "negative.tiff": (Image.fromarray(~deep), {"tiffinfo": {262: 0}, "quality": None}, grey),
        "edited.png": (colour, {"pnginfo": history}, colour),
        "turned.jpg": (sideways, {"exif": turned}, colour),
        "turned.tiff": (sideways, {"exif": turned, "quality": None}, colour),
        "turned.heic": (sideways, {"exif": turned.tobytes()}, colour),
        "grey.JPG": (grey, {}, grey),
        "cmyk.jpg": (colour.convert("CMYK"), {}, colour),
        "palette.gif": (palette, {}, palette),
        "ten-bit.tiff": (Image.fromarray(deep // 64), {"quality": None}, grey),
        "twelve-bit.png": (Image.fromarray(deep // 16), {}, grey),
        "deep.png": (Image.fromarray(deep), {}, grey),
        "clear.png": (Image.merge("RGBA", (*colour.split(), alpha)), {}, on_white),
        "png-inside.jpg": (colour, {"format": "PNG"}, colour),
        **{f"plain.{kind}": (colour, {}, colour) for kind in ("webp", "bmp", "avif", "HEIC")},
    }
    for name, (image, options, plain) in forms.items():
        options = {k: v for k, v in ({"quality": 98} | options).items() if v is not None}
        # Our own reader of HEIC cannot write it.
        (pillow_heif.from_pillow(image) if name.lower().endswith(".heic") else image).save(folder / name, **options)
        plain.convert("RGB").save(folder / f"{name}.png")
        yield folder / name, folder / f"{name}.png"


def test_each_odd_form_is_the_picture_that_a_person_sees(pretrained, tmp_path):
    pairs = list(odd_forms(tmp_path))
    for odd, plain in pairs:
        assert np.abs(np.asarray(read_image(odd), float) - np.asarray(Image.open(plain))).mean() < 2.5, odd.name
    views = [View(file) for pair in pairs for file in pair]
    vectors = Runner.of(pretrained, Processes.single("cpu")).collect(views, ["embedding"], "").tensors["embedding"]
    assert (vectors[::2] * vectors[1::2]).sum(1).min() >= 0.99


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_once_even_beside_a_malformed_tag(orientation, tmp_path):
    sound = struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    for name, tags in {"sound.jpg": [sound], "odd.jpg": [sound, resolution_as_text]}.items():
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        picture(1, 0).save(tmp_path / name, exif=exif)
    expected, once = ImageOps.exif_transpose(Image.open(tmp_path / "sound.jpg")), read_image(tmp_path / "odd.jpg")
    for found in (once, read_image(once), read_image(Image.open(tmp_path / "odd.jpg"))):
        assert np.array_equal(found, expected)


def test_a_200_megapixel_photograph_works(tmp_path):
    Image.new("L", (16_320, 12_240), 90).save(tmp_path / "large.jpg")
    assert read_image(tmp_path / "large.jpg", min_side=672).getpixel((5, 5)) == (90, 90, 90)


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    with pytest.raises(kr.KSPDError, match="megapixels"):
        read_image(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))


@pytest.mark.parametrize("keep", [0, 20, 900])
def test_a_truncated_file_is_named(keep, photos, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((photos / "train/class0/0.jpg").read_bytes()[:keep])
    with pytest.raises(kr.KSPDError, match=r"cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


def saved(kind, **options):
    Image.fromarray(skimage.data.chelsea()).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_with_all_its_pixels_is_read_and_one_without_is_named(options):
    whole, junk = saved("JPEG", **options), b"\0\0\1" + np.random.default_rng(0).bytes(9000)
    short_profile = whole[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + whole[2:]
    for odd in (whole[:-2], whole[:-2] + junk, whole + junk, short_profile):
        assert np.array_equal(read_image(odd), read_image(whole))
    for lacking in (40, len(whole) // 3):
        assert "truncated" in why_unreadable(whole[:-lacking])


def test_a_png_with_all_its_pixels_is_read_and_one_without_is_named():
    whole = saved("PNG")
    wrong_checksum = whole[:33] + struct.pack(">I4s", 3, b"tEXt") + b"a\0b" + bytes(4) + whole[33:]
    for odd in (whole[:-12], wrong_checksum, saved("PNG", exif=b"Exif\0\0 not exif")):
        assert np.array_equal(read_image(odd), read_image(whole))
    assert why_unreadable(whole[:-2000])


def test_a_heic_file_is_checked_whole_and_not_by_its_thumbnail():
    image = pillow_heif.from_pillow(Image.fromarray(skimage.data.chelsea()))
    image.info["thumbnails"] = [64]
    image.save(buffer := io.BytesIO())
    assert read_image(buffer.getvalue(), min_side=1).size == (451, 300)


def test_an_image_that_runs_out_of_memory_is_not_called_damaged(monkeypatch):
    content = saved("PNG")

    def load(_):
        raise MemoryError

    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", load)
    assert "memory ran out" in why_unreadable(content)


def damaged_forms():
    """Files of 451 x 300 px that can be read only after a repair."""
    png, jpeg = saved("PNG"), saved("JPEG")
    yield png[:33] + struct.pack(">I4s", 3, b"tEXt") + b"a\0b" + bytes(4) + png[33:]
    yield jpeg[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + jpeg[2:]
    yield jpeg[:-2]


@pytest.mark.parametrize("content", list(damaged_forms()), ids=["PNG chunk", "JPEG profile", "JPEG end"])
def test_a_damaged_file_is_held_to_the_pixel_limit_before_it_is_decoded(content, monkeypatch):
    assert read_image(content, max_pixels=451 * 300).size == (451, 300)
    decoded = []
    monkeypatch.setattr(ImageFile.ImageFile, "load", decoded.append)
    with pytest.raises(TooManyPixelsError, match=r"over 0\.1 megapixels"):
        read_image(content, max_pixels=100_000)
    assert decoded == []
