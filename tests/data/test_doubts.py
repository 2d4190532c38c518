"""Misread data must never give a confident figure."""

import json
import shutil

import pytest

import kspd_retrieval as kr
from kspd_retrieval._data import read_data
from kspd_retrieval._training import load_recipe, read_splits
from tests import layouts
from tests.photographs import TINY, words, write_classes, write_picture


@pytest.mark.parametrize(
    ("places", "cause"),
    [
        (["birds"], "class0, class1 lie deeper"),
        (["seg_train", "seg_test"], "name the splits train, val and test"),
        (["Images"], "TrainImages.txt"),
        (["train/images", "test/images"], "lie deeper"),
    ],
)
def test_folders_that_are_no_classes_are_refused_with_the_cause(places, cause, model_folder, kspd, tmp_path):
    for seed, place in enumerate(places):
        write_classes(tmp_path / "data" / place, 2, 3, seed)
    training = "train", "cpu", *words(TINY), f"data.root={tmp_path / 'data'}", "--out", tmp_path / "run"
    for command in (("evaluate", model_folder, tmp_path / "data"), training):
        status, out, err = kspd(*command)
        assert (status, out, cause in err) == (2, "", True), err
    assert any(cause in problem for problem in json.loads(kspd("data", tmp_path / "data", "--json")[1])["problems"])


def test_one_class_gets_no_recall(run, photos, tmp_path):
    shutil.copytree(photos / "test/class1", tmp_path / "class1")
    assert kr.evaluate(run, tmp_path) == {"top1": 1, "skipped": 0}
    assert kr.evaluate(run, tmp_path, photos)["recall@1"] == 1


@pytest.mark.parametrize(
    ("names", "are_classes"),
    [(["bus", "train"], True), (["freight_train", "steam_train"], True), (["set_images_part_1", "images_002"], False)],
)
def test_doubtful_names_are_classes_once_the_user_says_so(names, are_classes, model_folder, kspd, tmp_path):
    for number, name in enumerate(names):
        for i in range(2):
            write_picture(tmp_path / name / f"{i}.jpg", number, i)
    assert kspd("evaluate", model_folder, tmp_path)[0] == (0 if are_classes else 2)
    assert kspd("evaluate", model_folder, tmp_path, "--depth", 1)[0] == 0


def test_deeper_classes_get_a_warning_and_an_option(kspd, tmp_path, caplog):
    for number, place in enumerate(["fruit/kiwi", "fruit/mango", "greens/pepper/red"]):
        write_picture(tmp_path / place / "0.jpg", number)
    assert read_data(tmp_path).classes == ["fruit", "greens"]
    assert "fruit/kiwi, fruit/mango count as one class" in caplog.text
    assert read_data(kr.Data(tmp_path, depth=2)).classes == ["fruit/kiwi", "fruit/mango", "greens/pepper"]
    assert "greens/pepper/red" in kspd("data", tmp_path, "--depth", "all")[1]


@pytest.fixture
def with_a_copy(photos, tmp_path):
    """Twelve test images, and a thirteenth that is a copy of a training image."""
    data = shutil.copytree(photos, tmp_path / "data")
    shutil.copy(data / "train/class0/4.jpg", data / "test/class0/copy.jpg")
    return data


def test_copies_of_training_images_are_left_out_unless_asked_for(with_a_copy, model_folder, caplog):
    assert kr.evaluate(model_folder, with_a_copy)["queries"] == 12
    assert "1 images to measure are identical" in caplog.text
    assert kr.evaluate(model_folder, kr.Data(with_a_copy, drop_copies=False))["queries"] == 13
    assert "They inflate the figures" in caplog.text


@pytest.mark.parametrize("data", [["."], ["test", "--gallery", "train"]], ids=" ".join)
def test_evaluate_drops_copies(data, with_a_copy, model_folder, kspd, monkeypatch):
    monkeypatch.chdir(with_a_copy)
    for options, count in (([], 12), (["--drop-copies"], 12), (["--keep-copies"], 13)):
        assert json.loads(kspd("evaluate", model_folder, *data, *options, "--json")[1])["queries"] == count

    shutil.rmtree("test")
    shutil.copytree("train", "test")
    status, _, err = kspd("evaluate", model_folder, *data)
    assert status == 2
    assert "Every image to measure is a copy" in err


@pytest.mark.parametrize(
    ("options", "count"),
    [([], 12), (["--keep-copies"], 13), (["data.drop_copies=false"], 13)],
    ids=str,
)
def test_train_drops_copies(options, count, with_a_copy, kspd, tmp_path):
    settings = words(TINY | {"data.root": with_a_copy, "train.epochs": 0})
    kspd("train", "cpu", *settings, *options, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["queries"] == count


def test_a_run_whose_test_images_are_all_copies_is_measured_on_held_out_scenes(photos, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(photos / "train", tmp_path / "data" / split)
    settings = TINY | {"train.epochs": 0}
    figures = kr.train("cpu", settings | {"data.root": tmp_path / "data"}, out=tmp_path / "run")
    assert figures == kr.train("cpu", settings | {"data.root": tmp_path / "data/train"}, out=tmp_path / "other")


def test_an_official_layout_keeps_its_copies_unless_asked(tmp_path):
    settings = {"data.root": layouts.cars(tmp_path)}
    splits = read_splits(load_recipe("cpu", settings))
    for number, sample in enumerate([*splits.train, *splits.test]):
        write_picture(sample.path, 0, number)
    shutil.copy(splits.train[0].path, splits.test[0].path)
    assert read_splits(load_recipe("cpu", settings)).test == splits.test
    assert read_splits(load_recipe("cpu", settings | {"data.drop_copies": True})).test == splits.test[1:]


def test_compare_drops_copies(with_a_copy, kspd, tmp_path):
    settings = words(TINY | {"train.epochs": 0, "data.val_fraction": 0})
    kspd("compare", with_a_copy, *settings, "--pools", "avg", "--seeds", 1, "--out", tmp_path / "out")
    (trial,) = tmp_path.glob("out/trials/*")
    assert len(json.loads(trial.read_text())["outcomes"]["recall@1"]) == 12


def test_a_command_that_cannot_drop_copies_refuses_the_option(photos, kspd):
    status, _, err = kspd("data", photos, "--drop-copies")
    assert status == 2
    assert "--drop-copies" in err


def test_a_command_says_in_one_line_how_it_read_its_data(model_folder, photos, kspd):
    line = f"Read {photos} as a folder of classes: 36 images, 4 classes, 12 in test, 24 in train."
    assert kspd("evaluate", model_folder, photos)[2].splitlines() == [line]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: kr.evaluate(model, 7),
        lambda model: kr.evaluate(model, None),
        lambda model: kr.train("cpu", ["data.root=x"], out="run"),
        lambda model: kr.train(None, out="run"),
        lambda model: kr.train("cpu", out=None),
        lambda model: kr.Index.open(None),
        lambda model: kr.Data("photos", columns="label"),
        lambda model: kr.Data("photos", depth=0),
    ],
)
def test_an_argument_of_the_wrong_type_is_explained(call, model_folder):
    with pytest.raises(kr.KSPDError):
        call(model_folder)
