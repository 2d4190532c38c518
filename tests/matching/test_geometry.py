"""Finding a stored object in a query. The scenes are pasted together, so where everything is, is known."""

import io

import numpy as np
import pytest
from PIL import Image

from kspd_retrieval._data import Region
from kspd_retrieval._matching import Keypoints, align
from kspd_retrieval._search import keypoints_of_query, keypoints_to_store
from kspd_retrieval._workflows.demo_pictures import FLAVOURS, in_a_shop, pack_shot

SMOOTH, WITH_BITS, _, _, _, LIME = FLAVOURS


@pytest.fixture(scope="module")
def stored():
    return {each: Keypoints.unpack(keypoints_to_store(pack_shot(each))) for each in (SMOOTH, WITH_BITS, LIME)}


def shelf(*flavours):
    """Cartons of 200 x 400 px side by side, the first at (20, 40)."""
    scene = Image.new("RGB", (20 + 210 * len(flavours), 480), "#556")
    for place, flavour in enumerate(flavours):
        scene.paste(pack_shot(flavour).crop((120, 20, 320, 420)), (20 + 210 * place, 40))
    return scene


def test_a_shared_logo_aligns_a_look_alike_but_gives_it_far_less_support(stored):
    query = keypoints_of_query(in_a_shop(SMOOTH, 1))
    right, look_alike = align(query, stored[SMOOTH]), align(query, stored[WITH_BITS])
    assert len(look_alike.points) > 15
    assert right.support > 0.7 and look_alike.support < right.support / 2


def test_a_whole_neighbour_does_not_outvote_a_half_hidden_object_in_the_middle(stored):
    scene = shelf(LIME, SMOOTH, LIME)
    scene.paste("#c96", (230, 300, 430, 440))
    query = keypoints_of_query(scene)
    middle, neighbour = align(query, stored[SMOOTH]), align(query, stored[LIME])
    assert len(neighbour.points) > len(middle.points)
    assert middle.support > 2 * neighbour.support


@pytest.mark.parametrize("form", ["turned", "large JPEG", "region"])
def test_the_box_is_in_pixels_of_the_whole_upright_query(form, stored):
    scene, scale = shelf(LIME, SMOOTH, LIME), 1
    if form == "region":
        query = Region(scene, (150, 20, 520, 470))
    else:
        scale, exif = 4 if form == "large JPEG" else 1, Image.Exif()
        scene = scene.resize((scale * scene.width, scale * scene.height))
        if form == "turned":
            scene, exif[274] = scene.rotate(90, expand=True), 6
        scene.save(file := io.BytesIO(), "JPEG", exif=exif, quality=90)
        query = file.getvalue()
    found = align(keypoints_of_query(query), stored[SMOOTH])
    np.testing.assert_allclose(np.divide(found.box, scale), (230, 40, 430, 440), atol=4)
    np.testing.assert_allclose(found.points / scale - (230, 40), 440 * found.stored_points - (120, 20), atol=7)


def test_nothing_is_found_in_noise_or_in_a_blank_picture(stored):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((320, 240))
    for image in (noise, Image.new("RGB", (90, 70)), Image.new("RGB", (1, 1)), Image.new("RGB", (3000, 2))):
        assert align(keypoints_of_query(image), stored[LIME]) is None
        assert align(keypoints_of_query(pack_shot(LIME).reduce(4)), Keypoints.unpack(keypoints_to_store(image))) is None


def test_stored_keypoints_are_bounded_however_large_and_busy_the_picture():
    noise = np.random.default_rng(0).integers(256, size=(150, 150, 3), dtype=np.uint8)
    packed = keypoints_to_store(Image.fromarray(noise).resize((2000, 2000)))
    assert len(Keypoints.unpack(packed).points) == 512 and len(packed) < 42_000
