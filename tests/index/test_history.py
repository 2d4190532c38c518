"""The history of an index, and undoing its changes."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kspd_retrieval as kr
from tests import photographs
from tests.index.vectors import About, class_sums, everything, vectors_of
from tests.photographs import picture


@pytest.fixture
def index(place, model_folder, tmp_path):
    return kr.Index.build(place, photographs.write_classes(tmp_path / "photos", 2, 4), model_folder)


@pytest.fixture
def folder(model_folder, tmp_path):
    return kr.Index.build(tmp_path / "index", photographs.write_classes(tmp_path / "photos", 2, 4), model_folder)


def state(index):
    images = {match.id: (match.label, match.meta, About(match.score)) for match in everything(index).values()}
    return images, index.classes()


def label_of(index, id):
    return state(index)[0][id][0]


def test_each_undo_goes_one_change_further_back_and_can_itself_be_undone(index, tmp_path):
    first = next(iter(state(index)[0]))
    steps = [
        lambda: index.add_image(picture(0, 9), "class0", id="taught", meta={"store": "north"}),
        lambda: index.add_image(picture(1, 9), "class1", id="taught"),
        lambda: index.set_classes({"class0": {"price": 1}, "class1": {"price": 2, "size": "L"}}),
        lambda: index.rename("class1", "class0"),
        lambda: index.relabel(first, None),
        lambda: index.remove(label="class0"),
    ]
    states = [state(index)]
    for step in steps:
        step()
        states.append(state(index))
    for expected in states[-2::-1]:
        index.undo()
        assert state(index) == expected
    with pytest.raises(kr.KSPDError, match="nothing to undo"):
        index.undo()
    index.undo(index.history()[0]["id"])
    assert state(index) == states[1]


def test_a_removed_photograph_comes_back_under_a_later_label_and_a_later_model(folder, run):
    picture(5, 0).save(file := Path(folder._name).with_name("taught.png"))
    id, content = folder.add_image(file, "class0"), file.read_bytes()
    file.unlink()
    folder.remove(id=id)
    removal = folder.history()[0]["id"]
    folder.rename("class0", "renamed")
    folder.rebuild(run)
    folder.undo(removal)
    (best,) = folder.query(content, 1).matches
    assert (best.id, best.label, best.score) == (id, "renamed", pytest.approx(1, abs=1e-4))
    assert Path(best.path).read_bytes() == content


def test_undoing_an_add_restores_what_it_replaced_and_pruned(folder, tmp_path):
    before, sums = state(folder), class_sums(folder)
    picture(7, 0).save(tmp_path / "photos/class0/0.jpg")
    (tmp_path / "photos/class1/1.jpg").rename(tmp_path / "photos/class0/moved.jpg")
    (tmp_path / "photos/class1/2.jpg").unlink()
    picture(7, 1).save(tmp_path / "photos/class1/new.jpg")
    changes = folder.add(tmp_path / "photos", prune=True)
    assert (changes.added, changes.updated, changes.removed) == (1, 2, 1)
    assert folder.undo()["images"] == 4
    assert state(folder) == before
    np.testing.assert_allclose(class_sums(folder)["class0"][1], sums["class0"][1], atol=1e-5)


def test_what_a_later_change_touched_stays(folder, caplog):
    first = next(id for id, (label, *_) in state(folder)[0].items() if label == "class0")
    folder.set_classes({"class0": {"price": 1, "size": "L"}})
    folder.set_classes({"class0": {"price": 2}})
    folder.rename("class0", "new")
    folder.relabel(first, "other")
    late = folder.add_image(picture(0, 9), "new")
    *_, renaming, _, table = (change["id"] for change in folder.history())
    folder.undo(table)
    assert "the price of 'new'" in caplog.text
    folder.undo(renaming)
    assert (label_of(folder, first), label_of(folder, late)) == ("other", "class0")
    assert folder.classes()[0] == {"label": "class0", "count": 4, "meta": {"price": "2"}, "former_labels": []}


def test_a_change_that_later_ones_replaced_whole_is_refused(folder):
    first = next(iter(state(folder)[0]))
    folder.relabel(first, "a")
    folder.relabel(first, "b")
    folder.rename("b", "c")
    folder.rename("c", "d")
    _, renaming, _, relabelling = (change["id"] for change in folder.history())
    for id, cause in ((relabelling, "Later changes"), (renaming, "renamed again"), ("nothing", "has the id")):
        with pytest.raises(kr.KSPDError, match=cause):
            folder.undo(id)
    assert (label_of(folder, first), len(folder.history())) == ("d", 4)


def test_a_change_has_its_time_and_origin_and_survives_a_copy(kspd, folder, tmp_path, place):
    folder.remove(label="class1")
    assert kspd("index", "rename", tmp_path / "index", "class0", "=x")[0] == 0
    renaming, removal = json.loads(kspd("index", "history", tmp_path / "index", "--json")[1])
    assert (renaming["origin"], removal["origin"], removal["images"]) == ("command line", "Python", 4)
    assert abs((datetime.now(UTC) - datetime.fromisoformat(removal["time"])).total_seconds()) < 600
    copied = folder.copy(place)
    copied.undo(removal["id"])
    assert len(copied) == 8
    assert "Undid: Renamed 'class0' to '=x'" in kspd("index", "undo", tmp_path / "index")[2]
    assert "'=x' (undone)" in kspd("index", "history", tmp_path / "index")[1]


@pytest.mark.parametrize("way", ["time", "clear"])
def test_the_space_is_given_back(way, folder, tmp_path, monkeypatch):
    def size():
        return sum(file.stat().st_size for file in (tmp_path / "index").rglob("*") if file.is_file())

    noise = np.random.default_rng(0).integers(256, size=(600, 600, 3), dtype=np.uint8)
    before = size()
    folder.remove(id=folder.add_image(Image.fromarray(noise)))
    assert size() > before + 10**6
    if way == "clear":
        assert folder.clear_history() == 2
    else:
        later = time.time() + 31 * 86_400
        monkeypatch.setattr(time, "time", lambda: later)
        assert folder.history() == []
        kr.Index.open(tmp_path / "index").set_classes({"class0": {"price": 1}})
    assert size() < before + 200_000


def test_a_calibration_can_be_undone(write_classes, model_folder, tmp_path):
    index = kr.Index.build(tmp_path / "index", write_classes(tmp_path / "a.npz", [*range(6)] * 8), model_folder)
    own = index.info()
    first = index.calibrate(write_classes(tmp_path / "b.npz", [*range(6)] * 8, seed=2), 0.8)
    index.calibrate(write_classes(tmp_path / "c.npz", [*range(6)] * 6, seed=3), 0.95)
    for expected in (first, own):
        index.undo()
        assert {name: index.info()[name] for name in first} == {name: expected[name] for name in first}


def test_adding_the_folder_again_keeps_a_swap_and_is_no_change(folder, tmp_path):
    for old, new in (("class0", "spare"), ("class1", "class0"), ("spare", "class1")):
        folder.rename(old, new)
    swapped = state(folder)
    (tmp_path / "photos/class0/0.jpg").touch()
    changes = folder.add(tmp_path / "photos")
    assert (changes.conflicts, state(folder), len(folder.history())) == ([], swapped, 3)


def test_a_correction_outlives_a_merge_that_is_undone(folder, tmp_path):
    first = next(id for id, (label, *_) in state(folder)[0].items() if label == "class0")
    folder.relabel(first, "class1")
    corrected = state(folder)
    folder.rename("class0", "class1")
    folder.add(tmp_path / "photos")
    folder.undo()
    folder.add(tmp_path / "photos")
    assert state(folder) == corrected


def test_a_rename_is_not_undone_into_a_class_that_has_taken_its_label(folder):
    folder.rename("class0", "old")
    folder.rename("class1", "class0")
    with pytest.raises(kr.KSPDError, match="used again"):
        folder.undo(folder.history()[1]["id"])


def test_undo_goes_on_past_a_model_that_is_no_longer_kept(folder, run, model_folder):
    folder.remove(label="class0")
    folder.rebuild(run)
    folder.rebuild(model_folder)
    assert [folder.undo()["action"] for _ in range(2)] == ["rebuild", "remove"]


@pytest.mark.parametrize(
    ("later", "label"),
    [
        ([], "class0"),
        ([("class0", "a"), ("class1", "class0")], "a"),
        ([("class0", "class1"), ("class1", "first")], "first"),
        ([("class1", "first")], "class0"),
    ],
)
def test_a_removed_photograph_follows_its_class_and_not_its_label(folder, later, label):
    folder.rename("class0", "first")
    id = folder.add_image(picture(0, 9), "first")
    folder.remove(id=id)
    removal, _, renaming = (change["id"] for change in folder.history())
    folder.undo(renaming)
    for old, new in later:
        folder.rename(old, new)
    folder.undo(removal)
    assert label_of(folder, id) == label


def test_a_merge_is_not_undone_into_a_class_that_has_taken_its_label(folder):
    folder.add_image(picture(2, 0), "class2")
    folder.rename("class0", "class1")
    folder.rename("class2", "class0")
    with pytest.raises(kr.KSPDError, match="used again"):
        folder.undo(folder.history()[1]["id"])


def test_a_vector_that_a_later_change_replaced_stays(tmp_path):
    def holds(*numbers):
        best = [result.matches[0] for result in index.search(vectors_of(numbers), 1)]
        return [match.id for match in best if match.score > 0.9999]

    index = kr.Index.build(tmp_path / "index", {"embeddings": vectors_of([0, 1]), "ids": ["a", "b"]})
    index.add({"embeddings": vectors_of([2, 3, 4]), "ids": ["a", "b", "c"]})
    index.add({"embeddings": vectors_of([5, 6]), "ids": ["a", "c"]})
    index.undo(index.history()[1]["id"])
    assert holds(5, 1, 6) == ["a", "b", "c"]
    index.undo()
    assert holds(2, 1, 4) == ["a", "b", "c"]
