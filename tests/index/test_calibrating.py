"""What an index calibrates itself on, and what it keeps of that."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import kspd_retrieval as kr
from kspd_retrieval._index import upkeep
from tests.index.vectors import DIM, around, vectors_of
from tests.photographs import write_bursts
from tests.photographs import write_classes as write_photographs


@pytest.fixture
def build(write_classes, model_folder, tmp_path):
    return lambda classes: kr.Index.build(
        tmp_path / "index", write_classes(tmp_path / "index.npz", classes), model_folder
    )


def test_held_out_images_make_the_probability_true(build, write_classes, tmp_path):
    index, asked = build(np.repeat(range(20), 5)), np.tile(np.arange(26), 80)
    measured = write_classes(tmp_path / "measured.npz", asked, seed=2, noise=1)
    before = index.evaluate(measured)
    for precision in (0.6, 0.8):
        found = index.calibrate(write_classes(tmp_path / "held.npz", asked, seed=1, noise=1), precision)
        after = kr.Index.open(tmp_path / "index").evaluate(measured)
        assert (found["calibrated_on"], found["precision"]) == ("held-out images", precision)
        assert after["calibration_error"] < min(0.04, before["calibration_error"])
        assert after["precision"] > precision - 0.04
        for name in ("top1", "precision", "answered"):
            assert found["expected"][name] == pytest.approx(after[name], abs=0.04)


def test_a_calibration_that_says_nothing_of_keypoints_answers_without_them(build, tmp_path):
    index, queries = build(np.repeat(range(20), 5)), around(range(20), 1)
    before = [result.probability for result in index.search(queries)]
    document = json.loads(index._store.read(index._store.documents, "index", ["calibration"])["calibration"])
    del document["fields"]["verified"], document["fields"]["trust"]
    index._store.write(index._store.put_documents, "index", {"calibration": json.dumps(document).encode()})
    assert [result.probability for result in kr.Index.open(tmp_path / "index").search(queries)] == before


def test_an_index_says_when_it_cannot_calibrate_and_does_so_as_it_grows(build, write_classes, tmp_path, caplog):
    index = build(np.repeat(range(3), 3))
    assert "too few images" in caplog.text
    found = index.calibrate(precision=0.7)
    assert (found["calibrated_on"], found["threshold"]) == ("too few images", 0.5)
    assert [found["expected"][name] for name in ("top1", "precision", "answered")] == [None] * 3

    index.add(write_classes(tmp_path / "more.npz", np.repeat(range(6), 8), seed=1))
    assert (index.info()["calibrated_on"], index.info()["precision"]) == ("own images", 0.7)
    assert index.info()["expected"]["images"] == 57


def test_images_that_cannot_calibrate_are_refused(build, write_classes, tmp_path, caplog):
    index = build(np.repeat(range(6), 8))
    assert index.calibrate(tmp_path / "index.npz")["calibrated_on"] == "own images"
    assert "not held out" in caplog.text

    index.calibrate(write_classes(tmp_path / "held.npz", np.repeat(range(6), 6), seed=2))
    index.evaluate(tmp_path / "held.npz")
    assert "calibrated on these images" in caplog.text
    with pytest.raises(kr.KSPDError, match="earlier calibration stays"):
        index.calibrate(write_classes(tmp_path / "few.npz", [0, 1], seed=3))
    for precision in (0, 1, 90, float("nan")):
        with pytest.raises(kr.KSPDError, match="precision must be"):
            index.calibrate(precision=precision)


def test_the_calibration_images_are_asked_again_after_a_change(build, write_classes, tmp_path):
    index = build(np.repeat(range(6), 8))
    before = index.calibrate(write_classes(tmp_path / "held.npz", np.repeat(range(6), 20), seed=2))["expected"]
    (tmp_path / "held.npz").unlink()

    index.rename("class0", "first")
    assert index.info()["expected"] == before
    index.remove(label=["class1", "class2", "class3"])
    assert index.info()["calibrated_on"] == "held-out images"
    assert index.info()["expected"]["answered"] < 0.6 < before["answered"]
    assert index.calibrate(precision=0.8)["calibrated_on"] == "held-out images"


def test_the_calibration_images_outlive_their_files_a_copy_and_the_model(new_place, model_folder, run, tmp_path):
    photos, held_out = write_photographs(tmp_path / "photos", 4, 3), write_photographs(tmp_path / "held", 4, 8, seed=1)
    first = kr.Index.build(new_place(), photos, model_folder)
    first.calibrate(held_out, precision=0.8)
    shutil.rmtree(held_out)

    index = first.copy(new_place())
    index.rebuild(run)
    info = index.info()
    assert (info["calibrated_on"], info["precision"]) == ("held-out images", 0.8)
    assert (info["expected"]["images"], info["expected"]["top1"]) == (32, 1)


def test_calibration_images_that_join_the_index_no_longer_count(model_folder, tmp_path, caplog):
    index = kr.Index.build(tmp_path / "index", write_photographs(tmp_path / "photos", 4, 3), model_folder)
    index.calibrate(write_photographs(tmp_path / "held", 4, 8, seed=1))
    index.add(tmp_path / "held")
    assert index.info()["calibrated_on"] == "own images"
    assert "too few of its calibration images can still be used" in caplog.text


def test_more_shots_of_the_index_s_own_bursts_do_not_calibrate_it(model_folder, tmp_path, caplog):
    index = kr.Index.build(tmp_path / "index", write_bursts(tmp_path / "photos"), model_folder)
    assert index.calibrate(write_bursts(tmp_path / "same", seed=1))["calibrated_on"] == "own images"
    assert "from the scenes of the index's own" in caplog.text
    assert index.calibrate(write_bursts(tmp_path / "new", first_place=50))["calibrated_on"] == "held-out images"


def test_an_index_holds_out_the_scenes_that_its_table_names(write, model_folder, tmp_path):
    """Each scene's images are nearly one vector, and the labels are arbitrary."""
    scenes = np.repeat(range(24), 4)
    arrays = {"embeddings": around(scenes, noise=0.4), "labels": [f"class{scene % 4}" for scene in scenes]}
    index = kr.Index.build(tmp_path / "index", write(tmp_path / "all.npz", range(96), **arrays), model_folder)
    assert index.info()["expected"]["top1"] > 0.7

    records = index._store.read(index._store.page).records
    with_scenes = [replace(each, meta={"encounter": str(scene)}) for each, scene in zip(records, scenes, strict=True)]
    index._store.write(index._store.put, with_scenes)
    expected = index.calibrate()["expected"]
    assert expected["top1"] < 0.5
    assert expected["scenes"] == 24


def test_unrelated_adds_do_not_change_a_taught_class_s_answer(build, write_classes, tmp_path):
    index, query = build(np.repeat(range(6), 8)), around([50], seed=7, noise=0.4)
    index.add(write_classes(tmp_path / "taught.npz", [50], seed=1, noise=0.4))
    (before,) = index.search(query)
    for seed in range(2, 10):
        index.add(write_classes(tmp_path / f"{seed}.npz", [60 + seed], seed=seed))
    (after,) = index.search(query)
    assert (before.label, before.known) == (after.label, after.known) == ("class50", True)
    assert after.probability == pytest.approx(before.probability, abs=0.05)


@pytest.mark.parametrize("in_common", [0, 5], ids=["a fitted head", "a head that was never fitted"])
def test_one_image_a_class_answers_its_own_classes_and_refuses_most_others(in_common, write, model_folder, tmp_path):
    def embedded(vectors):
        return (vectors + in_common * np.ones(DIM) / DIM**0.5).astype(np.float32)

    arrays = {"embeddings": embedded(vectors_of(range(12))), "labels": [f"class{n}" for n in range(12)]}
    index = kr.Index.build(tmp_path / "index", write(tmp_path / "all.npz", range(12), **arrays), model_folder)
    known = index.search(embedded(around(np.arange(12), noise=0.5)))
    strangers = index.search(embedded(vectors_of(range(100, 200))))
    assert sum(result.known and result.label == f"class{n}" for n, result in enumerate(known)) >= 10
    assert sum(result.known for result in strangers) <= 40


def test_an_index_without_a_stored_calibration_answers_as_it_will_with_one(build):
    queries, index = around(np.arange(12), seed=1), build(np.repeat(range(10), 6))
    expected = [result.probability for result in index.search(queries)]
    index._store.write(index._store.put_documents, "index", {"calibration": None})
    assert [result.probability for result in index.search(queries)] == pytest.approx(expected, abs=1e-4)


def test_a_slow_recalibration_does_not_replace_a_newer_one(build, write_classes, tmp_path, monkeypatch):
    index, fit = build(np.repeat(range(6), 8)), upkeep.fit_calibration

    def overtaken(*arguments):
        kr.Index.open(tmp_path / "index").calibrate(write_classes(tmp_path / "held.npz", [*range(6)] * 6, seed=2))
        return fit(*arguments)

    monkeypatch.setattr(upkeep, "fit_calibration", overtaken)
    index.remove(label="class0")
    assert index.info()["calibrated_on"] == "held-out images"
