"""An index that fits its own head: what it learns from, and what it does when it has outgrown that."""

import shlex
import shutil

import pytest
import timm

import kspd_retrieval as kr
from kspd_retrieval._index import head, rebuilding
from kspd_retrieval._models import fingerprint
from tests.photographs import picture, write_classes, write_picture


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbone")
    timm.models.save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return f"local-dir:{folder}"


@pytest.fixture
def small(backbone, tmp_path):
    """An index of four images of two classes, and a folder that has those among 40 of four classes."""
    write_classes(tmp_path / "photos", 2, 2)
    index = kr.Index.build(tmp_path / "index", tmp_path / "photos", backbone, image_size=32)
    write_classes(tmp_path / "more", 4, 9, seed=1)
    return index


def learned(folder):
    return kr.load_model(folder).classes


def test_only_real_labels_of_training_images_are_learned(backbone, tmp_path):
    def built(name):
        kr.Index.build(tmp_path / f"{name}-index", tmp_path / name, backbone, image_size=32)
        return learned(tmp_path / f"{name}-index")

    write_classes(tmp_path / "splits/train", 2, 3)
    write_classes(tmp_path / "splits/test", 3, 2, seed=1)
    (tmp_path / "splits/train/class0/damaged.jpg").write_text("no")
    assert built("splits") == ["class0", "class1"]
    grown = kr.Index.open(tmp_path / "splits-index")
    for _ in range(2):  # It must outlast a new model too.
        grown.rebuild(backbone, image_size=32)
        assert learned(tmp_path / "splits-index") == ["class0", "class1"]
    for i in range(6):
        write_picture(tmp_path / f"batches/images_00{i % 2}/{i}.jpg", i)
    assert built("batches") is None
    shutil.copytree(tmp_path / "splits/train", tmp_path / "mostly-unlabelled")
    for i in range(9):
        write_picture(tmp_path / f"mostly-unlabelled/{i}.jpg", i, seed=5)
    assert built("mostly-unlabelled") is None


def test_an_outgrown_index_fits_its_head_again_and_keeps_what_it_was_taught(small, backbone, tmp_path):
    taught = small.add_image(picture(3, 77), "class3", id="taught")
    before = small.info()["fingerprint"]
    assert small.add(tmp_path / "more").added == 36
    assert small.info()["fingerprint"] != before
    assert learned(tmp_path / "index") == ["class0", "class1", "class2", "class3"]
    assert kr.load_model(tmp_path / "index").pretrained_cfg["input_size"] == (3, 32, 32)
    assert small.query(picture(3, 77)).matches[0].id == taught

    refitted = small.info()["fingerprint"]
    small.add(write_classes(tmp_path / "few", 4, 2, seed=2))
    assert (len(small), small.info()["fingerprint"]) == (49, refitted)


@pytest.mark.slow
def test_images_taught_one_by_one_have_the_head_fitted_in_another_process(small, tmp_path):
    with small:
        for i in range(32):
            small.add_image(picture(i % 4, 100 + i), f"class{i % 4}")
    assert len(learned(tmp_path / "index")) == 4


def test_an_index_that_cannot_refit_itself_names_the_command(backbone, place, tmp_path, monkeypatch, caplog, kspd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(head, "REFITS_UP_TO", 20)
    index = kr.Index.build(place, write_classes(tmp_path / "photos", 2, 2), backbone, image_size=(48, 32))
    before = index.info()["fingerprint"]
    index.add(write_classes(tmp_path / "more", 4, 9, seed=1))
    assert index.info()["fingerprint"] == before
    (advice,) = [message for message in caplog.messages if "outgrown the 4 images" in message]
    _, *command = shlex.split(advice.split("`")[1])
    assert command[-2:] == ["--image-size", "48x32"]
    assert kspd(*command)[0] == 0
    assert kr.Index.open(place).info()["fingerprint"] != before


def test_a_refit_gives_way_to_a_model_that_came_while_it_waited(small, run, tmp_path, monkeypatch):
    original = rebuilding.model_and_fit

    def after_a_persons_rebuild(*arguments):
        monkeypatch.setattr(rebuilding, "model_and_fit", original)
        kr.Index.open(tmp_path / "index").rebuild(run)
        return original(*arguments)

    monkeypatch.setattr(rebuilding, "model_and_fit", after_a_persons_rebuild)
    small.add(tmp_path / "more")
    assert small.info()["fingerprint"] == fingerprint(kr.load_model(run))


def test_a_refit_that_fails_loses_nothing(small, tmp_path, caplog):
    before = small.info()["fingerprint"]
    (tmp_path / "photos/class0/0.jpg").unlink()
    small.add(tmp_path / "more")
    assert (len(small), small.info()["fingerprint"]) == (40, before)
    assert "keeps its old head" in caplog.text


def test_a_trained_model_is_never_replaced(run, tmp_path, caplog):
    index = kr.Index.build(tmp_path / "index", write_classes(tmp_path / "photos", 2, 2), run)
    before = index.info()["fingerprint"]
    index.add(write_classes(tmp_path / "more", 4, 20, seed=1))
    assert index.info()["fingerprint"] == before
    assert "train a model on them all" in caplog.text


def test_no_command_uses_an_unfitted_head_in_silence(photos, tmp_path, kspd, caplog):
    kr.save_model(kr.swap_pool(timm.create_model("test_resnet"), num_classes=4, reduce_to=8), tmp_path / "model")
    model, few = tmp_path / "model", photos / "test"
    for command in (
        ["index", "build", tmp_path / "index", few, "--model", model],
        ["index", "rebuild", tmp_path / "index", "--model", model],
        ["embed", model, few, "--out", tmp_path / "few.npz"],
        ["index", "build", tmp_path / "from-file", tmp_path / "few.npz", "--model", model],
        ["evaluate", model, few],
        ["predict", model, few],
    ):
        caplog.clear()
        status, _, said = kspd(*command)
        assert status == 0
        assert "never fitted" in said + caplog.text
