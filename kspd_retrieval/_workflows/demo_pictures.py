"""Draws the demo's pictures: cartons of one brand that look alike, as pack shots and as held up in a shop."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_FRONT, _SIDE_WIDTH = (200, 400), 70
_SHOP = 640, 560
_CREAM, _GREEN = "#fbf3dc", "#1f6b3a"


class Flavour(NamedTuple):
    """All that tells one carton from the others."""

    name: str
    kind: str
    peel: str
    flesh: str

    @property
    def label(self) -> str:
        return f"{self.name}-{self.kind}".lower().replace(" ", "-")


FLAVOURS = [
    Flavour("Orange", "smooth", "#f08a12", "#ffb23e"),
    Flavour("Orange", "with bits", "#f08a12", "#ffb23e"),
    Flavour("Blood orange", "smooth", "#e8701a", "#b3202c"),
    Flavour("Grapefruit", "smooth", "#f3b53a", "#f2706a"),
    Flavour("Lemon", "smooth", "#ecd019", "#fbee84"),
    Flavour("Lime", "smooth", "#5aa52c", "#bfdf72"),
]
STRANGER = Flavour("Plum", "nectar", "#542a6e", "#c9a13b")


def _front(flavour: Flavour) -> Image.Image:
    """It is drawn at twice its size, since Pillow does not smooth the edges of shapes."""
    image = Image.new("RGB", (400, 800), _CREAM)
    draw, rng = ImageDraw.Draw(image), np.random.default_rng(list(flavour.label.encode()))
    draw.rectangle((0, 0, 400, 36), _GREEN)
    draw.ellipse((40, 60, 360, 220), _GREEN, "#d8b54a", 7)
    draw.text((200, 128), "Grove", "white", anchor="mm", font_size=88, stroke_width=2)
    draw.text((200, 187), "pure juice", "#f1dc8e", anchor="mm", font_size=27)
    for _ in range(7):
        x, y = rng.uniform((60, 270), (340, 500))
        draw.regular_polygon((x, y, rng.uniform(25, 45)), 3, int(rng.integers(120)), "#3f9248", _GREEN, 3)
    for radius in (88, 74, 62):
        x, y = rng.uniform((100, 320), (300, 480))
        draw.circle((x, y), radius, _CREAM, flavour.peel, 12)
        flesh = x - radius + 17, y - radius + 17, x + radius - 17, y + radius - 17
        for angle in rng.integers(40) + np.arange(0, 360, 40):
            draw.pieslice(flesh, angle, angle + 40, flavour.flesh, _CREAM, 2)
    draw.text((200, 615), flavour.name, _GREEN, anchor="mm", font_size=58, stroke_width=1)
    draw.rounded_rectangle((60, 665, 340, 725), 30, flavour.peel)
    draw.text((200, 695), flavour.kind.upper(), "black", anchor="mm", font_size=38)
    draw.text((200, 762), "Never from concentrate  1 litre", _GREEN, anchor="mm", font_size=24)
    return image.resize(_FRONT, Image.Resampling.LANCZOS)


def _paste(canvas: Image.Image, face: Image.Image, corners: np.ndarray) -> None:
    own = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * face.size
    homography = cv2.getPerspectiveTransform(*np.array([corners, own], np.float32)).ravel()[:8].tolist()
    warped = face.convert("RGBA").transform(
        canvas.size, Image.Transform.PERSPECTIVE, homography, Image.Resampling.BICUBIC
    )
    canvas.paste(warped, mask=warped)


def pack_shot(flavour: Flavour) -> Image.Image:
    picture = Image.new("RGB", (440, 440), "white")
    picture.paste(_front(flavour), (120, 20))
    return picture


def in_a_shop(flavour: Flavour, seed: int) -> Image.Image:
    """The carton, turned so that a side shows, in front of shelves of the others."""
    rng, shop = np.random.default_rng([seed, *flavour.label.encode()]), Image.new("RGB", _SHOP, "#3a3d42")
    others = [_front(each).resize((110, 220)) for each in FLAVOURS]
    for top in range(-int(rng.integers(150)), shop.height, 270):
        for left in range(-int(rng.integers(110)), shop.width, 118):
            shop.paste(others[rng.integers(len(others))], (left, top))
        ImageDraw.Draw(shop).rectangle((0, top + 220, shop.width, top + 244), "#c9ccd1")
    shop = shop.point(lambda level: int(0.62 * level)).filter(ImageFilter.GaussianBlur(1.6))

    turn = np.exp(1j * rng.uniform(-0.35, 0.35)) * rng.uniform(0.9, 1.08)
    centre, far = complex(*np.divide(_SHOP, 2) + rng.uniform(-25, 25, 2)), rng.uniform(165, 190)
    front = np.array([-80 - far * 1j, 85 - 205j, 85 + 205j, -80 + far * 1j])
    side = np.array([85 - 205j, 85 + _SIDE_WIDTH - 180j, 85 + _SIDE_WIDTH + 180j, 85 + 205j])
    flank = Image.new("RGB", (_SIDE_WIDTH, 400), "#cfc6ad")
    ImageDraw.Draw(flank).multiline_text((6, 60), "Shake\nwell and\nkeep cold\n\n" * 4, _GREEN, font_size=12)
    for face, corners in ((flank, side), (_front(flavour), front)):
        _paste(shop, face, (corners * turn + centre).view(float).reshape(4, 2))

    brightness = np.linspace(rng.uniform(0.7, 1.05), rng.uniform(0.7, 1.05), shop.width)
    light = np.outer(brightness, (1, 0.95, rng.uniform(0.78, 0.95)))
    pixels = np.asarray(shop.filter(ImageFilter.GaussianBlur(0.7))) * light + rng.normal(0, 3, (*_SHOP[::-1], 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
