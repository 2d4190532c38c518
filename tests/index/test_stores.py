"""One contract, which a folder and a Milvus collection both keep."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import timm

import kspd_retrieval as kr
from kspd_retrieval._index import BrowsableIndex, building, rebuilding
from tests.index.vectors import around, class_sums, contents, everything, label_of, number_of, vectors_of
from tests.photographs import picture, write_classes, write_picture

AWKWARD = ['say "hi"', "it's", "back\\slash\\", '"] or row > 0 or label in ["', "50% {x}", "車 é", "two\nlines"]


@pytest.fixture
def numbered(place, write, model_folder, tmp_path):
    """Images 0 to 599, with the column `third`."""
    meta = [json.dumps({"third": str(n % 3)}) for n in range(600)]
    return BrowsableIndex.build(place, write(tmp_path / "v.npz", range(600), meta=meta), model_folder, preset="exact")


def nearest(query, numbers, k):
    numbers = np.array(numbers)
    return numbers[np.argsort(-vectors_of(numbers) @ query)[:k]].tolist()


def test_a_search_finds_what_numpy_finds(numbered):
    queries = vectors_of([1000, 1001, 7])
    for query, result in zip(queries, numbered.search(queries, 20), strict=True):
        numbers = list(map(number_of, result.matches))
        assert numbers == nearest(query, range(600), 20)
        assert [match.score for match in result.matches] == pytest.approx(vectors_of(numbers) @ query, abs=1e-5)
        assert [(m.label, m.meta) for m in result.matches] == [(label_of(n), {"third": str(n % 3)}) for n in numbers]
    assert contents(numbered) == set(range(600))
    assert {"count": 600, "labels": 7, "dim": 16, "preset": "exact"}.items() <= numbered.info().items()


def test_pages_list_each_image_of_a_class_once(numbered):
    ids, after = [], -1
    while after is not None:
        records, after = numbered.page("label2", after, limit=10)
        ids += [record.id for record in records]
    assert sorted(ids) == sorted(match.id for match in everything(numbered).values() if match.label == "label2")
    assert numbered.examples({"label2": 86, "label3": 1000})["label2"] == ids[0]
    assert numbered.columns("third") == {"0", "1", "2"}


def test_filters_and_options_hold(numbered):
    (query,) = vectors_of([9])

    def found(k=5, **options):
        return list(map(number_of, numbered.query(query, k, **options).matches))

    assert found(where={"third": "1"}) == nearest(query, range(1, 600, 3), 5)
    both = [n for n in range(600) if n % 3 < 2 and n % 7 == 4]
    assert found(where={"third": ["0", "1"]}, label="label4") == nearest(query, both, 5)
    assert found(exclude_self=True) == nearest(query, range(600), 6)[1:]
    assert found(where={"third": "0"}, exclude_self=True) == nearest(query, range(0, 600, 3), 6)[1:]
    best_of_each = [nearest(query, range(n, 600, 7), 1)[0] for n in range(7)]
    assert found(50, one_per_label=True) == nearest(query, best_of_each, 7)
    best_of_each[9 % 7] = nearest(query, range(9 % 7, 600, 7), 2)[1]
    assert found(50, one_per_label=True, exclude_self=True) == nearest(query, best_of_each, 7)
    assert sorted(found(100, rerank="reciprocal")) == sorted(nearest(query, range(600), 100))
    assert found(where={"third": "9"}) == found(where={"third": []}) == []
    with pytest.raises(kr.KSPDError, match="Did you mean 'third'"):
        found(where={"thrid": "1"})


def test_one_per_label_looks_past_a_large_class(place, write_classes, model_folder, tmp_path):
    index = kr.Index.build(place, write_classes(tmp_path / "v.npz", [0] * 300 + [1, 2], noise=0.1), model_folder)
    labels = [match.label for match in index.query(vectors_of([0])[0], 3, one_per_label=True).matches]
    assert (labels[0], sorted(labels)) == ("class0", ["class0", "class1", "class2"])


def test_a_change_through_one_handle_shows_through_another(numbered, place, write, tmp_path):
    other = kr.Index.open(place)
    assert other.query(vectors_of([3])[0]).label == "label3"
    assert numbered.remove("/photos/0.jpg", label="label3") == 87
    changes = numbered.add(write(tmp_path / "more.npz", [1, 2, 700], labels=["label1", "renamed", "new"]))
    assert (changes.added, changes.updated) == (1, 1)
    assert contents(other) == {n for n in range(1, 600) if n % 7 != 3} | {700}
    assert [result.label for result in other.search(vectors_of([2, 700]))] == ["renamed", "new"]
    assert "label3" not in {candidate.label for candidate in other.query(vectors_of([3])[0]).candidates}
    assert (len(other), other.info()["labels"]) == (514, 8)
    with pytest.raises(kr.KSPDError, match="nothing was removed"):
        other.remove("/photos/1.jpg", id="absent")
    assert other.remove("/photos") == 514
    assert numbered.query(vectors_of([3])[0]).matches == []


def test_texts_stay_texts(place, model_folder, tmp_path):
    rows = [[write_picture(tmp_path / f"{n}.jpg", n), text, text, text] for n, text in enumerate(AWKWARD)]
    with (tmp_path / "table.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([["path", "label", "id", 'a "column"'], *rows])
    index = kr.Index.build(place, tmp_path / "table.csv", model_folder)
    for text in AWKWARD:
        for column in ("label", "id", 'a "column"'):
            (match,) = index.query(vectors_of([0])[0], where={column: text}).matches
            assert (match.id, match.label, match.meta) == (text, text, {'a "column"': text})
    assert (index.remove(id=AWKWARD[3]), len(index)) == (1, len(AWKWARD) - 1)


def test_add_follows_a_folder(place, run, tmp_path):
    photos = write_classes(tmp_path / "photos", 3, 3)
    index = kr.Index.build(place, photos, run)
    id = index.query(photos / "class0/0.jpg", 1).matches[0].id
    (photos / "class0/0.jpg").rename(photos / "class1/moved.jpg")
    (photos / "class2/0.jpg").unlink()
    write_picture(photos / "class2/1.jpg", 2, 77)
    write_picture(photos / "class3/0.jpg", 3)
    changes = index.add(photos, prune=True)
    assert (changes.added, changes.updated, changes.removed, len(index)) == (1, 2, 1, 9)
    (match,) = index.query(photos / "class1/moved.jpg", 1).matches
    assert (match.id, match.label) == (id, "class1")
    assert index.add(photos).updated == 0


def test_an_added_image_is_kept_replaced_and_removed(place, run, tmp_path):
    index = kr.Index.build(place, write_classes(tmp_path / "photos", 3, 3), run)
    id = index.add_image(picture(5, 0), "first", meta={"store": "north"})
    assert index.add_image(picture(5, 0), "second") == id
    result = kr.Index.open(place, model=run).query(picture(5, 0), rerank="patches")
    assert (result.label, result.matches[0].id, result.matches[0].meta) == ("second", id, {"store": "north"})
    assert all(match.rerank_score is not None for match in result.matches)  # So its picture could be read.
    index.add_image(picture(6, 0), "third", id=id)
    assert (index.query(picture(6, 0)).label, len(index), index.info()["labels"]) == ("third", 10, 4)
    with pytest.raises(kr.KSPDError, match="already names"):
        index.add_image(picture(7, 0), id=result.matches[1].id)
    assert (index.remove(id=id), index.info()["labels"]) == (1, 3)


def test_the_class_sums_follow_every_change(numbered, write, tmp_path):
    numbered.add(write(tmp_path / "more.npz", range(590, 610), labels=["new"] * 20))
    numbered.remove("/photos/1.jpg", label="label0")
    numbered.relabel(everything(numbered)[Path("/photos/2.jpg")].id, "new")
    members = {f"label{n}": [i for i in range(3, 590) if i % 7 == n] for n in range(1, 7)}
    members["new"] = [2, *range(590, 610)]
    expected = {label: (len(of), pytest.approx(vectors_of(of).sum(0), abs=1e-4)) for label, of in members.items()}
    assert class_sums(numbered) == expected


def test_a_rebuild_keeps_everything_but_the_vectors(place, run, model_folder, tmp_path, embedded):
    photos = write_classes(tmp_path / "photos", 3, 3)
    index = kr.Index.build(place, photos, run)
    index.add_image(picture(5, 0), "taught", meta={"store": "north"})
    index.relabel(everything(index)[photos / "class0/0.jpg"].id, "corrected")
    index.remove(photos / "class1/0.jpg")
    index.rename("class2", "renamed")
    reader = kr.Index.open(place)
    before = {match.id: (match.label, match.meta) for match in everything(reader).values()}

    embedded.clear()
    index.rebuild(preset="hnsw")
    assert embedded == []
    assert reader.info()["preset"] == "hnsw"

    index.rebuild(model_folder)
    assert {match.id: (match.label, match.meta) for match in everything(reader).values()} == before
    for image in (photos / "class0/1.jpg", picture(5, 0)):
        assert kr.Index.open(place, model=model_folder).query(image).matches[0].score == pytest.approx(1, abs=1e-4)
    changes = index.add(photos)
    assert (changes.added, changes.updated, changes.kept) == (0, 0, 2)
    index.add(photos, overwrite=True)
    assert index.query(photos / "class1/0.jpg").matches[0].score == pytest.approx(1, abs=1e-4)


def test_what_is_taught_during_a_rebuild_is_kept(place, run, photos, monkeypatch):
    model = timm.create_model("kspd_net", backbone="test_resnet", pool="avg", embed_dim=8, num_classes=0, img_size=32)
    index = kr.Index.build(place, photos, run, split="test")
    other, recalibrate = kr.Index.open(place, model=run), rebuilding.recalibrate

    def teach_first(*arguments, **options):
        monkeypatch.setattr(rebuilding, "recalibrate", recalibrate)
        other.add_image(picture(5, 0), "late")
        other.remove(label="class0")
        recalibrate(*arguments, **options)

    monkeypatch.setattr(rebuilding, "recalibrate", teach_first)
    index.rebuild(model)
    result = index.query(picture(5, 0), 99)
    assert (result.matches[0].label, result.matches[0].score) == ("late", pytest.approx(1, abs=1e-4))
    assert {match.label for match in result.matches} == {"late", "class1", "class2", "class3"}
    assert other.remove(label="class1") == 3
    assert index.info()["dim"] == 8


def test_a_rebuild_that_lacks_a_photograph_changes_nothing(place, run, model_folder, tmp_path):
    photos = write_classes(tmp_path / "photos", 2, 2)
    index = kr.Index.build(place, photos, run)
    before = index.info()
    (photos / "class0/0.jpg").unlink()
    with pytest.raises(kr.KSPDError, match=r"0\.jpg has gone"):
        index.rebuild(model_folder)
    assert index.info() == before | {"missing": 1, "missing_files": [str(photos / "class0/0.jpg")]}


def test_an_interrupted_build_cannot_be_opened_and_goes_on(place, model_folder, tmp_path, embedded, monkeypatch):
    photos, put = write_classes(tmp_path / "photos", 2, 20), building.Sync.put
    monkeypatch.setattr(building, "IMAGES_IN_A_COMMIT", 8)
    monkeypatch.setattr("kspd_retrieval._embedding.runner._LARGEST_BATCH", 8)

    def put_24(sync, *chunk):
        if sync.changes.added == 24:
            raise KeyboardInterrupt
        put(sync, *chunk)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(building.Sync, "put", put_24)
        kr.Index.build(place, photos, model_folder)
    with pytest.raises(kr.KSPDError, match="kspd index build"):
        kr.Index.open(place)

    embedded.clear()
    (photos / "class0/0.jpg").unlink()
    index = kr.Index.build(place, photos, model_folder)
    assert len(embedded) == 16
    assert {label: count for label, (count, _) in class_sums(index).items()} == {"class0": 19, "class1": 20}
    assert not list(tmp_path.glob(".*"))


def test_ten_simultaneous_adds_are_all_kept(place, run, photos):
    index = kr.Index.build(place, photos, run, split="test")
    with ThreadPoolExecutor(10) as pool:
        ids = list(pool.map(lambda seed: index.add_image(picture(5, seed), "new"), range(10)))
    reader = kr.Index.open(place)
    assert {match.id for match in everything(reader).values() if match.label == "new"} == set(ids)
    assert class_sums(reader)["new"][0] == 10


def test_a_calibration_is_stored(place, write_classes, model_folder, tmp_path):
    index = kr.Index.build(place, write_classes(tmp_path / "a.npz", [*range(8)] * 6), model_folder)
    assert index.info()["calibrated_on"] == "own images"
    summary = index.calibrate(write_classes(tmp_path / "b.npz", [*range(12)] * 10, seed=1), precision=0.95)
    other = kr.Index.open(place)
    assert summary["calibrated_on"] == "held-out images"
    assert summary.items() <= other.info().items()
    metrics = other.evaluate(write_classes(tmp_path / "c.npz", [*range(12)] * 10, seed=2))
    assert (metrics["queries"], metrics["unknown"]) == (120, 40)
    assert min(metrics["top1"], metrics["unknown_auroc"], metrics["precision"]) > 0.85


def test_a_copy_answers_alike_there_and_back(place, write_classes, model_folder, tmp_path, monkeypatch):
    first = kr.Index.build(tmp_path / "first", write_classes(tmp_path / "a.npz", [*range(8)] * 70), model_folder)
    first.calibrate(write_classes(tmp_path / "b.npz", [*range(12)] * 10, seed=1))
    id = first.add_image(picture(1, 0), "added", meta={"store": "north"})
    with monkeypatch.context() as patch:
        patch.delattr("kspd_retrieval._embedding.Runner.encode")
        there = first.copy(place, preset="exact")
        back = kr.Index.open(place, model=model_folder).copy(tmp_path / "back")
    queries = around([*range(12)], seed=3)
    expected = first.search(queries)
    shutil.rmtree(tmp_path / "first")
    for index in (there, back):
        for result, wanted in zip(index.search(queries), expected, strict=True):
            assert [(m.id, m.path) for m in result.matches if m.id != id] == [
                (m.id, m.path) for m in wanted.matches if m.id != id
            ]
            assert (result.label, result.known) == (wanted.label, wanted.known)
            assert result.probability == pytest.approx(wanted.probability, abs=1e-4)
    (match,) = back.query(picture(1, 0), where={"store": "north"}, rerank="patches").matches
    assert (match.id, match.label, match.rerank_score is None) == (id, "added", False)
    with pytest.raises(kr.KSPDError, match="already"):
        back.copy(place)


def test_a_wrong_model_and_a_second_build_are_refused(numbered, place, new_place, run, photos):
    with pytest.raises(kr.KSPDError, match="not the model of"):
        kr.Index.open(place, model=run)
    with pytest.raises(kr.KSPDError, match="not the model of"):
        kr.Index(place, model=run).add(photos)
    with pytest.raises(kr.KSPDError, match="index add"):
        kr.Index.build(place, photos, run)
    with pytest.raises(kr.KSPDError, match="kspd index build"):
        kr.Index.open(new_place())
    assert len(numbered) == 600


def test_the_commands_take_either(kspd, place, run, photos, tmp_path):
    query, model = photos / "test/class1/0.jpg", ("--model", run)
    for command in (
        ["build", place, photos, "--split", "train", *model],
        ["add", place, write_picture(tmp_path / "new.jpg", 5), "--label", "new", *model],
        ["remove", place, "--label", "class0"],
        ["query", place, query, "--html", tmp_path / "results.html", *model],
        ["copy", place, tmp_path / "copy", *model],
    ):
        assert kspd("index", *command)[0] == 0
    assert json.loads(kspd("index", "info", place, "--json")[1])["count"] == 19
    assert json.loads(kspd("index", "query", place, query, "--json", *model)[1])[0]["label"] == "class1"
    metrics = json.loads(kspd("index", "evaluate", place, photos, "--json", *model)[1])
    assert (metrics["top1"], metrics["unknown"]) == (1, 3)
