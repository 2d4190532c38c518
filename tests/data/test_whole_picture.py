"""The model sees all of a picture or a box, whatever its shape."""

import json

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform, resolve_model_data_config

import kspd_retrieval as kr
from kspd_retrieval._data import Preprocessing, Sample, View, read_image, size_for
from kspd_retrieval._data.images import shape_of
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import Runner
from kspd_retrieval._files import with_box
from kspd_retrieval._models import fingerprint
from tests.photographs import TINY, picture, words

CPU = Processes.single("cpu")
sides = st.integers(1, 700)


def seen_by(model, image):
    return Runner.of(model, CPU).collect([View(image)], ["images"], "").tensors["images"][0]


def bordered(size):
    overlay = {"crop_mode": "border", "crop_pct": 1.0}
    return timm.create_model("kspd_net", backbone="test_resnet", img_size=size, pretrained_cfg_overlay=overlay)


@pytest.mark.parametrize(("shape", "size"), [((300, 150), 64), ((100, 400), 64), ((240, 240), (128, 64))])
def test_padding_is_what_timms_border_gives(shape, size):
    model = bordered(size)
    smooth = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 12, 3), dtype=np.uint8)).resize(shape)
    expected = create_transform(**resolve_model_data_config(model))(smooth)
    torch.testing.assert_close(seen_by(model, smooth), expected, atol=0.04, rtol=0)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(sides, sides, st.integers(32, 128), st.integers(32, 128), st.integers(0, 99))
def test_any_picture_fills_one_side_of_the_input_and_keeps_its_shape(width, height, across, down, seed):
    preprocessing = Preprocessing(down, across, 1.0, "border", "bicubic", fill=(0, 0, 0))
    image, scale = Image.new("RGB", (width, height), "white"), min(across / width, down / height)
    is_picture = preprocessing.pixels(image)[..., 0] > 0
    assert is_picture.shape == (down, across)
    assert is_picture.any(0).sum() == pytest.approx(width * scale, abs=1)
    assert is_picture.any(1).sum() == pytest.approx(height * scale, abs=1)
    assert preprocessing.random_pixels(image, True, seed).any()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
def test_the_shape_in_the_header_is_that_of_the_upright_picture(suffix, tmp_path):
    exif, file = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = 6
    if suffix == "heic":
        import pillow_heif

        pillow_heif.from_pillow(picture(0, 0)).save(file, exif=exif.tobytes())
    else:
        picture(0, 0).save(file, exif=exif)
    assert shape_of(file) == read_image(file).size == (72, 80)
    assert shape_of(with_box(file, (60, 10, 90, 70))) == (12, 60)
    assert shape_of(tmp_path / "missing.jpg") is None


@pytest.mark.parametrize(
    ("backbone", "shape", "size"),
    [
        ("resnet18", (100, 100), (224, 224)),
        ("resnet18", (100, 200), (416, 224)),
        ("vit_small_patch14_dinov2", (100, 100), (224, 224)),
        ("vit_small_patch14_dinov2", (400, 300), (224, 294)),
        ("swin_tiny_patch4_window7_224", (100, 200), (224, 224)),
    ],
)
def test_the_input_takes_the_shape_of_the_pictures(backbone, shape, size, tmp_path):
    Image.new("RGB", shape).save(tmp_path / "one.png")
    assert size_for(backbone, [Sample(tmp_path / "one.png")]) == size


@pytest.mark.parametrize("size", ["[128,64]", "128x64"])
def test_a_recipe_takes_a_height_and_a_width(size, photos, tmp_path, kspd):
    given = words(TINY | {"train.epochs": 1, "data.augment": "crop", "data.image_size": size, "data.root": photos})
    for resume in ([], ["--resume"]):
        assert kspd("train", "cpu", *given, "--out", tmp_path / "run", *resume)[0] == 0
    assert seen_by(kr.load_model(tmp_path / "run"), picture(0, 0)).shape == (3, 128, 64)


@pytest.mark.slow
def test_tall_boxes_that_differ_only_at_their_ends_are_told_apart(pretrained, tmp_path, kspd):
    shelf, rows = Image.new("RGB", (320, 216)), ["path,label,xmin,ymin,xmax,ymax"]
    for bottle in range(4):
        for third, number in enumerate((bottle, 9, bottle)):
            shelf.paste(picture(number, 0), (80 * bottle, 72 * third))
        rows.append(f"shelf.png,bottle{bottle},{80 * bottle},0,{80 * bottle + 72},216")
    shelf.save(tmp_path / "shelf.png")
    (tmp_path / "shelf.csv").write_text("\n".join(rows))
    assert kspd("index", "build", tmp_path / "index", tmp_path / "shelf.csv", "--image-size", "96x64")[0] == 0
    first, second, *_ = kr.Index.open(tmp_path / "index").query(shelf, box=(160, 0, 232, 216)).matches
    assert (first.label, first.score) == ("bottle2", pytest.approx(1, abs=1e-3))
    assert second.score < 0.95
    status, _, said = kspd("index", "build", tmp_path / "other", tmp_path / "shelf.csv", "--image-size", "96,64")
    assert status and "such as 256x128" in said


def test_a_stored_model_whose_border_meant_the_centre_keeps_its_embeddings_and_its_fingerprint(tmp_path):
    model = bordered(64)
    kr.save_model(model, tmp_path / "old")
    config = json.loads((tmp_path / "old/config.json").read_text())
    config["model_args"]["format_version"] = 2
    (tmp_path / "old/config.json").write_text(json.dumps(config))
    kr.save_model(kr.load_model(tmp_path / "old"), tmp_path / "again")

    tall, stored_fingerprint = picture(0, 0).resize((40, 120)), fingerprint(model)
    model.pretrained_cfg["crop_mode"] = "center"
    for folder in ("old", "again"):
        assert fingerprint(kr.load_model(tmp_path / folder)) == stored_fingerprint
        assert torch.equal(seen_by(kr.load_model(tmp_path / folder), tall), seen_by(model, tall))
