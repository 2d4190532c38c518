"""Retraining and rolling back. An untrained model cannot tell the look-alikes apart, and a fitted one can."""

import json

import pytest

import kspd_retrieval as kr
from kspd_retrieval._index import retraining
from tests.photographs import TINY_KSPD, lookalike

FROZEN = TINY_KSPD | {"train.epochs": 0, "train.head_epochs": 0}
WORSE = FROZEN | {"model.embed_dim": 2, "data.image_size": 32, "model.pool": "avg", "model.pool_options": {}}
del WORSE["model.pool_options.reduce_to"]


@pytest.fixture(scope="module")
def good(lookalikes, tmp_path_factory):
    kr.train("cpu", FROZEN, data=lookalikes / "train", out=(out := tmp_path_factory.mktemp("good") / "run"))
    return out


def fingerprint_of(place):
    return kr.Index.open(place).info()["fingerprint"]


@pytest.mark.slow
def test_a_better_model_takes_over_and_a_rollback_keeps_what_was_taught(place, lookalikes, model_folder, monkeypatch):
    index = kr.Index.build(place, lookalikes, model_folder, split="train")
    index.calibrate(lookalikes / "test")
    other, first, compare = (
        kr.Index.open(place, model=model_folder),
        fingerprint_of(place),
        retraining._Retraining.compare,
    )

    def compare_while_taught(self):
        other.add_image(lookalike(0, 77), "meanwhile")
        return compare(self)

    monkeypatch.setattr(retraining._Retraining, "compare", compare_while_taught)
    before = index.evaluate(lookalikes / "test")["top1"]
    outcome = index.retrain("cpu", FROZEN)
    assert outcome["promoted"] and outcome["lead"]["low"] > 0 and outcome["queries"] == 40
    assert outcome["old"]["top1"] == pytest.approx(before, abs=0.11)
    assert fingerprint_of(place) != first and other.query(lookalike(0, 77)).matches[0].label == "meanwhile"

    other.add_image(lookalike(1, 77), "since")
    index.rollback()
    assert fingerprint_of(place) == first
    assert [each.matches[0].label for each in other.query_many([lookalike(0, 77), lookalike(1, 77)])] == [
        "meanwhile",
        "since",
    ]
    assert [(each["action"], each["undone"]) for each in index.history()[:3]] == [
        ("rollback", False),
        ("teach", False),
        ("retrain", True),
    ]


def test_a_worse_model_is_not_promoted_and_neither_model_learns_from_its_queries(
    kspd, good, lookalikes, tmp_path, monkeypatch
):
    index = kr.Index.build(tmp_path / "index", lookalikes / "train", good)
    status, _, said = kspd("index", "retrain", tmp_path / "index")
    assert status == 2 and "the index has 0" in said
    index.add(lookalikes / "test")

    learn, outcomes, learned, asked = retraining._Retraining.learn, retraining._Retraining._outcomes, [], []
    monkeypatch.setattr(retraining._Retraining, "learn", lambda *given: learned.append(given[1]) or learn(*given))
    monkeypatch.setattr(retraining._Retraining, "_outcomes", lambda *given: asked.append(given[4]) or outcomes(*given))
    before = index.info()
    outcome = index.retrain("cpu", WORSE)
    assert not outcome["promoted"] and outcome["lead"]["high"] < 0 and index.info() == before
    for samples, queries in zip(learned, asked[::2], strict=True):
        assert {each.scene for each in samples}.isdisjoint(each.scene for each in queries)
        assert all(query.path.is_relative_to(lookalikes / "test") for query in queries)


def test_a_rebuild_keeps_the_model_before_and_undo_returns_to_it(kspd, lookalikes, good, model_folder, tmp_path):
    index = kr.Index.build(tmp_path / "index", lookalikes / "train", good)
    assert "keeps no earlier model" in kspd("index", "rollback", tmp_path / "index")[2]
    expected = index.query(lookalike(0, 77))
    index.rebuild(model_folder)
    index.rebuild(preset="hnsw")
    copied = index.copy(tmp_path / "copy")
    assert copied.undo()["action"] == "rebuild"
    found = copied.query(lookalike(0, 77))
    assert [(each.id, each.score) for each in found.matches] == [
        (each.id, pytest.approx(each.score, abs=1e-5)) for each in expected.matches
    ]


@pytest.mark.slow
def test_an_index_that_has_learned_every_image_is_compared_by_fitting_it_again(kspd, lookalikes, pretrained, tmp_path):
    kr.Index.build(tmp_path / "index", lookalikes / "train", image_size=64)
    settings = [f"{key}={value}" for key, value in WORSE.items() if value != {}]
    worse = json.loads(kspd("index", "retrain", tmp_path / "index", "cpu", *settings, "--json")[1])
    assert (worse["promoted"], worse["old"]["top1"], worse["queries"]) == (False, 1, 32)
    assert "lead       +0.0 points" in kspd("index", "retrain", tmp_path / "index")[1]


def test_a_calibration_image_that_was_taught_since_is_no_query(lookalikes, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._index.given_queries._KEPT_WHOLE_UP_TO", 0)  # As for a phone's photograph.
    index = kr.Index.build(tmp_path / "index", lookalikes / "train", model_folder)
    index.calibrate(lookalikes / "test")
    index.add_image(lookalikes / "test/class0/0.png", "class0")
    index.export(tmp_path / "export")
    assert 30 <= len(list(tmp_path.glob("export/calibration/*"))) < 40
