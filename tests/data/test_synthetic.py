"""Cutting objects out, and drawing synthetic views of them."""

import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from kspd_retrieval._data import Sample, Stage, Synthetic, cut_out, views_of, views_to_fit
from tests.photographs import picture

RED, BLUE = (220, 20, 20), (20, 20, 220)


def ring(background, colour=RED, mode="RGB"):
    image = Image.new(mode, (100, 80), background)
    ImageDraw.Draw(image).ellipse((20, 10, 79, 69), outline=colour, width=12)
    return image


def samples_of(sizes):
    return [Sample(Path(f"/{n}/{i}.jpg"), f"class{n}") for n, size in enumerate(sizes) for i in range(size)]


@pytest.mark.parametrize("background", ["white", "black", "#80c0a0"])
def test_an_object_is_cut_from_a_plain_background_of_any_colour(background):
    cutout = cut_out(ring(background), 256)
    assert cutout.is_cut and cutout.box == (0.2, 0.125, 0.8, 0.875)
    assert cutout.tight.getpixel((0, 0))[3] == 0 and cutout.tight.getpixel((30, 3)) == (*RED, 255)


def test_a_white_object_on_a_transparent_background_keeps_its_shape(tmp_path):
    ring((0, 0, 0, 0), "white", "RGBA").save(tmp_path / "ring.png")
    cutout = cut_out(tmp_path / "ring.png", 256)
    assert cutout.box == (0.2, 0.125, 0.8, 0.875)
    assert cutout.filled.getpixel((30, 3)) == (255, 255, 255, 255) and cutout.filled.getpixel((30, 30))[3] == 0


@pytest.mark.parametrize("image", [picture(0, 0), Image.new("RGB", (50, 50), "white"), Image.new("RGB", (1, 300))])
def test_a_picture_with_nothing_to_cut_stays_whole_and_can_be_drawn(image, tmp_path):
    image.save(file := tmp_path / "image.png")
    assert not cut_out(file, 256).is_cut
    stage = Stage(((file, "other"), (tmp_path / "gone.png", "other")))
    assert {max(Synthetic(file, "own", stage, seed, seed % 2).draw(64).size) for seed in range(12)} == {64}


def test_views_show_their_object_among_other_classes_and_depend_only_on_their_seed(tmp_path):
    ring("white").save(red := tmp_path / "red.png")
    ring("white", BLUE).save(blue := tmp_path / "blue.png")
    stage = Stage(((red, "red"), (blue, "blue")))
    views = [Synthetic(red, "red", stage, seed) for seed in range(20)]
    drawn = [np.asarray(view.draw(96)).astype(int) for view in views]
    shares = np.array([[(each[..., a] > 2 * each[..., b] + 30).mean() for a, b in ((0, 2), (2, 0))] for each in drawn])
    assert shares[:, 0].min() > 0.05 and (shares[:, 1] > 0.02).sum() > 10
    assert len({each.tobytes() for each in drawn}) == 20
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(views[7])).draw(96), drawn[7])


@pytest.mark.parametrize(
    ("sizes", "each", "expected"),
    [
        ([1] * 10, "auto", [24] * 10),
        ([1] * 128, "auto", [12] * 128),
        ([1] * 5000, "auto", [8] * 192),
        ([40, 40, 3, 1], "auto", []),
        ([4, 4], "auto", []),
        ([1, 2, 9], 5, [5, 5]),
        ([1, 1], 0, []),
    ],
)
def test_classes_of_few_images_share_a_budget_of_views(sizes, each, expected):
    assert list(Counter(view.label for _, view in views_to_fit(samples_of(sizes), each)).values()) == expected


def test_among_classes_of_photographs_only_a_studio_picture_gets_views(tmp_path):
    ring("white").save(tmp_path / "studio.png")
    picture(0, 0).save(tmp_path / "photo.png")
    lone = [Sample(tmp_path / f"{name}.png", name) for name in ("studio", "photo")]
    assert [view.label for _, view in views_to_fit([*samples_of([40, 40]), *lone])] == ["studio"] * 8


def test_each_view_names_the_image_that_it_shows():
    samples = samples_of([2, 5, 1])
    views, owners = views_of(samples, [False, True], 4)
    assert len(views) == 2 * 8 + 2 * 4
    assert [getattr(view.source, "picture", view.source) for view in views] == [samples[i].path for i in owners]
