"""An index of one picture a class. Its model is untrained and tiny, so only keypoints can get these answers right."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._embedding import Runner
from kspd_retrieval._index.naming import Namer
from kspd_retrieval._recognition import Rule
from kspd_retrieval._workflows.demo_pictures import FLAVOURS, STRANGER, in_a_shop, pack_shot
from tests.photographs import TINY, picture, write_classes

KNOWN, LATER = FLAVOURS[:3], FLAVOURS[5]


def small(image):
    return image.reduce(2)


@pytest.fixture(scope="module")
def built(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalogue")
    for flavour in KNOWN:
        (folder / "pictures" / flavour.label).mkdir(parents=True)
        pack_shot(flavour).reduce(3).save(folder / "pictures" / flavour.label / "front.png")
    kr.Index.build(folder / "index", folder / "pictures", model_folder).close()
    return folder


@pytest.fixture
def catalogue(built, tmp_path):
    shutil.copytree(built, tmp_path / "shop")
    with kr.Index.open(tmp_path / "shop/index") as index:
        yield index


def documents(index, kind):
    return index._store.read(index._store.documents, kind)


def test_it_calibrates_on_views_that_are_not_among_its_images_and_says_so(kspd, built):
    facts = json.loads(kspd("index", "info", built / "index", "--json")[1])
    assert (facts["count"], facts["calibrated_on"], facts["keypoints"]) == (3, "synthetic views", True)
    assert facts["expected"]["images"] == 48
    assert "48 synthetic views" in kspd("index", "info", built / "index")[1]


def test_keypoints_name_look_alikes_and_leave_a_stranger_unknown(catalogue):
    *results, stranger = catalogue.query_many([small(in_a_shop(flavour, 1)) for flavour in (*KNOWN, STRANGER)])
    assert [(result.label, result.known) for result in results] == [(flavour.label, True) for flavour in KNOWN]
    assert not stranger.known
    for result in results:
        left, top, right, bottom = result.box
        assert left < 160 < right < left + 170 and top < 140 < bottom
        assert result.sighting.id == next(match.id for match in result.matches if match.label == result.label)


def test_the_answer_does_not_depend_on_k_or_on_the_batch_and_a_vector_gets_no_box(catalogue):
    photo, vector = small(in_a_shop(KNOWN[1], 2)), np.ones(16)
    alone, (by_vector, in_batch) = catalogue.query(photo, k=1), catalogue.query_many([vector, photo])
    assert (in_batch.label, in_batch.box) == (alone.label, alone.box)
    assert in_batch.probability == pytest.approx(alone.probability, abs=1e-3)
    assert by_vector.box is None and by_vector.probability == pytest.approx(catalogue.search([vector])[0].probability)


def test_keypoints_do_not_bring_back_what_a_filter_or_exclude_self_leaves_out(catalogue, tmp_path):
    own = tmp_path / "shop/pictures" / KNOWN[0].label / "front.png"
    assert catalogue.query(own).label == KNOWN[0].label
    assert catalogue.query(own, label=KNOWN[2].label).label == KNOWN[2].label
    assert catalogue.query(own, exclude_self=True).label != KNOWN[0].label


def test_a_copy_in_either_store_answers_alike_without_the_files(place, built, tmp_path):
    shutil.copytree(built / "index", tmp_path / "index")
    index, photo = kr.Index.open(tmp_path / "index"), small(in_a_shop(KNOWN[2], 3))
    expected, pictures = index.query(photo), built / "pictures"
    pictures.rename(built / "away")
    try:
        with index.copy(place) as copied:
            found = copied.query(photo)
            assert documents(copied, "views") == documents(index, "views") != {}
    finally:
        (built / "away").rename(pictures)
    assert (found.label, found.box) == (KNOWN[2].label, expected.box)
    assert found.probability == pytest.approx(expected.probability, abs=1e-3)


def test_an_added_class_gets_views_and_keypoints_and_loses_them_when_it_is_removed(catalogue):
    before = {kind: documents(catalogue, kind) for kind in ("views", "keypoints")}
    id = catalogue.add_image(added := pack_shot(LATER).reduce(3), LATER.label)
    assert catalogue.query(small(in_a_shop(LATER, 1))).sighting.id == id
    assert catalogue.query(added, label=LATER.label).matches[0].score == pytest.approx(1, abs=1e-4)
    assert [len(documents(catalogue, kind)) for kind in before] == [4, 4]
    catalogue.remove(id=id)
    assert {kind: documents(catalogue, kind) for kind in before} == before


def test_a_class_is_scored_by_the_mean_of_its_picture_and_its_views(model_folder, tmp_path, monkeypatch):
    index = kr.Index.build(tmp_path / "index", write_classes(tmp_path / "photos", 2, 8), model_folder)
    collect, seen = Runner.collect, []
    monkeypatch.setattr(Runner, "collect", lambda *arguments: seen.append(collect(*arguments)) or seen[-1])
    index.add_image(picture(5, 0), "new")
    (own,), views = (each.tensors["embedding"].numpy() for each in seen)
    mean, store = 0.25 * own + 0.75 * views.mean(0), index._store
    with store.reading():
        sums = Namer(store, Rule())._sums
    assert len(views) == 8
    np.testing.assert_allclose(sums.totals[sums.labels.index("new")], mean, atol=1e-6)


def test_a_filter_does_not_make_a_look_alike_known(catalogue):
    result = catalogue.query(small(in_a_shop(KNOWN[0], 1)), label=KNOWN[1].label)
    assert result.label == KNOWN[1].label and result.probability < 0.5


@pytest.mark.slow
def test_a_removed_picture_leaves_no_view_that_shows_it(catalogue):
    before = documents(catalogue, "calibration")
    catalogue.remove(label=KNOWN[0].label)
    assert not before.keys() & documents(catalogue, "calibration").keys()
    assert catalogue.info()["calibrated_on"] == "synthetic views"


def test_a_picture_that_is_labelled_later_gets_its_views(catalogue):
    id = catalogue.add_image(pack_shot(LATER).reduce(3))
    assert len(documents(catalogue, "views")) == 3
    catalogue.relabel(id, LATER.label)
    assert len(documents(catalogue, "views")) == 4


def test_keypoints_stay_off_where_they_match_nothing_until_they_are_asked_for(model_folder, tmp_path, caplog):
    rng = np.random.default_rng(0)
    for number in range(40):
        (folder := tmp_path / "photos" / f"class{number % 4}").mkdir(parents=True, exist_ok=True)
        blots = rng.integers(256, size=(12, 12, 3), dtype=np.uint8)
        Image.fromarray(blots).resize((96, 96), Image.Resampling.BICUBIC).save(folder / f"{number}.png")
    index = kr.Index.build(tmp_path / "index", tmp_path / "photos", model_folder)
    assert (index.info()["calibrated_on"], index.info()["keypoints"]) == ("own images", False)
    assert documents(index, "keypoints") == {}

    query = Image.open(tmp_path / "photos/class1/5.png").rotate(80, Image.Resampling.BICUBIC)
    plain = index.query(query, 40)
    assert plain.box is None and not plain.matches[0].path.endswith("/5.png")
    gone = next(match for match in plain.matches[1:] if match.label != "class1")
    Path(gone.path).unlink()
    reranked = index.query(query, 40, rerank="keypoints").matches
    assert reranked[0].path.endswith("/5.png") and reranked[0].rerank_score > reranked[0].score + 0.3
    assert reranked.index(gone) == plain.matches.index(gone) and "keeps its rank" in caplog.text


@pytest.mark.slow
def test_photographs_take_the_place_of_the_views_and_outlive_a_new_model(catalogue, run, tmp_path):
    for flavour in KNOWN:
        (folder := tmp_path / "photos" / flavour.label).mkdir(parents=True)
        for seed in range(12):
            small(in_a_shop(flavour, seed)).save(folder / f"{seed}.jpg", quality=90)
    lines = [f"{path},{path.parent.name},{scene}" for scene, path in enumerate(sorted(tmp_path.glob("photos/*/*")))]
    (tmp_path / "table.csv").write_text("\n".join(["path,label,scene", *lines]))
    summary = catalogue.calibrate(tmp_path / "table.csv")
    assert (summary["calibrated_on"], summary["keypoints"], summary["expected"]["top1"]) == ("held-out images", True, 1)
    catalogue.rebuild(run)
    assert (catalogue.info()["calibrated_on"], len(documents(catalogue, "keypoints"))) == ("held-out images", 3)
    assert catalogue.evaluate(tmp_path / "photos")["top1"] == 1


def test_a_run_learns_from_views_of_a_catalogue_and_its_report_shows_them(built, tmp_path):
    kr.train("cpu", TINY | {"data.views": 6}, data=built / "pictures", out=tmp_path / "run")
    report = (tmp_path / "run/report.html").read_text()
    assert "18 views of 3 classes" in report and report.count("data:image/jpeg") == 3 * 6
    with pytest.raises(kr.KSPDError, match="No class has two images"):
        kr.train("cpu", TINY | {"data.views": 0}, data=built / "pictures", out=tmp_path / "other")


def test_keypoints_keep_to_the_studio_picture_when_photographs_are_taught(catalogue):
    studio = catalogue.query(photo := small(in_a_shop(KNOWN[0], 1))).sighting.id
    taught = catalogue.add_image(photo.rotate(3), KNOWN[0].label)
    result = catalogue.query(photo)
    assert (result.matches[0].id, result.sighting.id) == (taught, studio)
