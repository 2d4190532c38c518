"""What a run measures itself on, and what it hands on to an index."""

import json
import shutil

import numpy as np
import pytest
import torch

import kspd_retrieval as kr
from kspd_retrieval._data import View, read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import LabelledFolds, Runner
from kspd_retrieval._embedding.compression import by_classes
from kspd_retrieval._embedding.moments import moments_of
from tests.photographs import TINY, shot, words, write_bursts, write_classes

FROZEN = {key: value for key, value in TINY.items() if key != "train.head_epochs"} | {"train.epochs": 0}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    """Every class shows the same thing, so only the places can be learned."""
    root = tmp_path_factory.mktemp("places")
    for place in range(24):
        (root / f"class{place % 4}").mkdir(exist_ok=True)
        for i in range(4):
            shot(0, place, i).save(root / f"class{place % 4}/{place}-{i}.png")
    return root


@pytest.fixture(scope="module")
def frozen_run(lookalikes, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "frozen"
    kr.train("cpu", FROZEN, data=lookalikes / "test", out=out)
    return out


@pytest.mark.parametrize("settings", [FROZEN, TINY | {"data.val_fraction": 0.4}], ids=["frozen", "fine-tuned"])
def test_a_model_that_learned_only_the_places_is_not_called_good(settings, places, kspd, tmp_path):
    status, out, err = kspd("train", "cpu", f"data.root={places}", *words(settings), "--out", tmp_path)
    assert status == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["top1"] < 0.55
    assert "Scenes among the 96 training images" in err
    assert "scenes" in out and "95% intervals" in out


def test_a_frozen_run_takes_one_picture_a_class_and_says_that_it_measured_nothing(tmp_path):
    figures = kr.train("cpu", FROZEN, data=write_classes(tmp_path / "catalogue", 6, 1), out=tmp_path / "run")
    assert not figures and figures.basis.startswith("Nothing was measured")
    assert len(kr.load_model(tmp_path / "run").classes) == 6


def test_a_frozen_run_is_measured_on_all_its_images_and_learns_from_them_all(frozen_run, lookalikes, tmp_path):
    assert json.loads((frozen_run / "metrics.json").read_text())["queries"] == 40
    whole = FROZEN | {"train.head_epochs": 0, "data.val_fraction": 0}
    kr.train("cpu", whole, data=lookalikes / "test", out=tmp_path)
    torch.testing.assert_close(kr.load_model(frozen_run).state_dict(), kr.load_model(tmp_path).state_dict())


def test_a_finished_frozen_run_gives_its_figures_again(frozen_run, lookalikes, tmp_path):
    again = kr.train(
        "cpu", FROZEN, data=lookalikes / "test", out=shutil.copytree(frozen_run, tmp_path / "run"), resume=True
    )
    assert again == pytest.approx(json.loads((frozen_run / "metrics.json").read_text()))
    assert again.intervals["top1"].low < again["top1"] <= again.intervals["top1"].high


def test_a_fold_s_head_is_the_one_that_its_images_alone_would_give(frozen_run, lookalikes):
    runner = Runner.of(kr.load_model(frozen_run), Processes.single("cpu"))
    views = [View(sample.path) for sample in read_data(lookalikes / "test").samples]
    targets, is_held = np.arange(40) // 10, np.arange(40) % 5 == 0
    folds = LabelledFolds.read(runner, views, np.arange(len(views)) % len(targets), targets, whitening=4, unseen=False)

    sketches = runner.model.neck.sketch(runner.collect(views, ["descriptor"], "").tensors["descriptor"])
    rows = by_classes(moments_of((sketches[~is_held], torch.from_numpy(targets[~is_held])), 4), 16, 4, folds.emphasis)
    expected, found = torch.nn.functional.normalize(sketches @ rows.T).numpy(), folds.without(is_held).vectors
    np.testing.assert_allclose(found @ found.T, expected @ expected.T, atol=5e-3)


def test_where_every_class_is_one_scene_nothing_is_measured_and_the_run_says_why(kspd, tmp_path):
    files = sorted(write_bursts(tmp_path / "photos", places=1).glob("*/*"))
    rows = [f"{file},{file.parent.name},{file.parent.name}" for file in files]
    (tmp_path / "table.csv").write_text("\n".join(["path,label,scene", *rows]))
    status, out, _ = kspd(
        "train", "cpu", f"data.root={tmp_path / 'table.csv'}", *words(FROZEN), "--out", tmp_path / "run"
    )
    assert (status, json.loads((tmp_path / "run/metrics.json").read_text())) == (0, {})
    assert "Add photographs of other scenes" in out


def test_a_report_carries_the_warning_of_a_test_split_from_the_same_bursts(tmp_path):
    write_bursts(tmp_path / "data/train")
    write_bursts(tmp_path / "data/test", seed=1)
    kr.train("cpu", FROZEN, data=tmp_path / "data", out=tmp_path / "run")
    assert "of the test images are from the same scenes" in (tmp_path / "run/report.html").read_text()


def test_an_index_expects_what_was_held_out_and_not_what_the_model_remembers(places, tmp_path):
    kr.train("cpu", FROZEN, data=places, out=tmp_path / "run")
    index = kr.Index.build(tmp_path / "index", places, tmp_path / "run")
    assert index.evaluate(places)["top1"] > 0.7
    assert index.info()["expected"]["top1"] < 0.55
    assert index.info()["expected"]["answered"] == 0
    assert not index.query(shot(0, 99, 0)).known
    assert index.query(places / "class1/1-0.png").known


def test_the_held_out_predictions_follow_the_model_until_it_is_trained_further(frozen_run, lookalikes, tmp_path):
    model, photos = kr.load_model(frozen_run), lookalikes / "test"
    kr.save_model(model, tmp_path / "saved")
    index = kr.Index.build(tmp_path / "index", photos, tmp_path / "saved")
    expected = index.info()["expected"]
    assert expected["images"] == 40

    index.rename("class0", "renamed")
    assert index.calibrate()["expected"] == expected
    model.neck.projection.weight.data[0] *= 2
    assert kr.Index.build(tmp_path / "further", photos, model).info()["expected"]["top1"] is None


def test_a_damaged_file_of_predictions_is_named(frozen_run, lookalikes, tmp_path):
    model = shutil.copytree(frozen_run / "model", tmp_path / "model")
    (model / "held_out.npz").write_bytes((model / "held_out.npz").read_bytes()[:500])
    with pytest.raises(kr.KSPDError, match=r"held_out\.npz is damaged"):
        kr.Index.build(tmp_path / "index", lookalikes / "test", model)
