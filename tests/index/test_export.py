"""What goes out of an index comes back in: an export, an index as DATA, a table of answers, and one's own vectors."""

import csv
import json
import shutil

import faiss
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kspd_retrieval as kr
from kspd_retrieval._data.tables.writing import escaped, unescaped
from tests.index.vectors import About, around, vectors_of
from tests.photographs import picture, write_classes


def rows_of(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def state(index):
    matches = index.search(np.ones((1, 16)), 99)[0].matches
    return {each.id: (each.label, each.meta, each.box, About(each.score)) for each in matches}, index.classes()


@pytest.fixture
def taught(place, model_folder, tmp_path):
    files = sorted(write_classes(tmp_path / "photos", 2, 4).rglob("*.jpg"))
    rows = [f"{file},{file.parent.name},0,0,{side},50" for file in files for side in (40, 60)]
    (tmp_path / "table.csv").write_text("\n".join(["path,label,x_min,y_min,x_max,y_max", *rows]))
    index = kr.Index.build(place, tmp_path / "table.csv", model_folder)
    index.add_image(picture(4, 0), "class1", id="-taught", meta={"Split": "a;b\nc", "=x": "'+1", "meta.id": "-5"})
    index.add_image(picture(5, 0))
    index.set_classes({"class0": {"price": "@2"}})
    index.rename("class0", "=1+1")
    return index


@given(st.text("'=+-@1.a", max_size=5))
@settings(derandomize=True, max_examples=300)
def test_no_cell_is_a_formula_and_each_comes_back(text):
    cell = escaped(text)
    assert unescaped(cell) == text
    assert not cell.startswith(("=", "+", "@")) and (not cell.startswith("-") or float(cell) <= 0)


def test_an_export_is_data_and_its_faiss_ids_are_its_rows(taught, tmp_path):
    out = tmp_path / "export"
    assert taught.export(out) == 18
    with pytest.raises(kr.KSPDError, match="already in use"):
        taught.export(out)
    shutil.rmtree(tmp_path / "photos")
    rows = rows_of(out / "images.csv")
    assert {row["label"] for row in rows} == {"'=1+1", "class1", ""} and len(list(out.glob("images/*"))) == 10

    with np.load(out / "embeddings.npz") as arrays:
        vectors, ids = arrays["embeddings"], arrays["ids"].tolist()
    assert ids == [unescaped(row["id"]) for row in rows]
    _, found = faiss.read_index(str(out / "index.faiss")).search(vectors, 1)
    assert [ids[i] for i in found[:, 0]] == [result.matches[0].id for result in taught.search(vectors, 1)]
    for number, data in enumerate((out, out / "embeddings.npz")):
        assert state(kr.Index.build(tmp_path / str(number), data, out / "model")) == state(taught)


def test_an_index_is_data_and_what_was_taught_does_not_depend_on_it(kspd, taught, place, model_folder, tmp_path):
    assert json.loads(kspd("data", place, "--json")[1])["classes"] == {"=1+1": 8, "class1": 9}
    with pytest.raises(kr.KSPDError, match="to itself"):
        taught.add(place)
    other = kr.Index.build(tmp_path / "other", place, model_folder)
    assert state(other) == state(taught)
    taught.remove(id="-taught")
    assert other.info()["missing"] == 0


def test_missing_files_are_named_and_their_rows_are_still_exported(kspd, model_folder, tmp_path, caplog):
    index = kr.Index.build(tmp_path / "index", write_classes(tmp_path / "photos", 2, 4), model_folder)
    (gone := tmp_path / "photos/class1/2.jpg").unlink()
    assert json.loads(kspd("index", "info", tmp_path / "index", "--json")[1])["missing_files"] == [str(gone)]
    assert index.export(tmp_path / "export") == len(rows_of(tmp_path / "export/images.csv")) == 8
    assert f"vectors of 1 images: {gone}" in caplog.text


def test_a_folder_s_answers_go_to_a_table_that_replaces_only_earlier_answers(kspd, model_folder, tmp_path):
    index = kr.Index.build(tmp_path / "index", photos := write_classes(tmp_path / "photos", 2, 4), model_folder)
    index.rename("class0", "=1+1")
    index.set_classes({"=1+1": {"price": 2}})
    (photos / "class1/broken.jpg").write_text("no image")
    for _ in range(2):
        assert kspd("index", "query", tmp_path / "index", photos, "--csv", tmp_path / "answers.csv")[:2] == (0, "")
    first, *_, broken = rows = rows_of(tmp_path / "answers.csv")
    expected = index.query(first["query"])
    assert (len(rows), first["label"], first["price"], first["match"]) == (9, "'=1+1", "2", expected.matches[0].id)
    assert float(first["probability"]) == pytest.approx(expected.probability, abs=1e-3)
    assert broken["query"].endswith("broken.jpg") and broken["problem"] and not broken["label"]
    (tmp_path / "mine.csv").write_text("label,price")
    assert kspd("index", "query", tmp_path / "index", photos, "--csv", tmp_path / "mine.csv")[0] == 2


def test_own_vectors_make_an_index_with_no_model(place, tmp_path):
    vectors = 3 * vectors_of(range(40)).astype(float)
    index = kr.Index.build(place, {"embeddings": vectors, "labels": np.arange(40) % 4, "store": ["a", "b"] * 20})
    index.add({"vectors": torch.tensor(vectors_of([40])), "ids": ["a/../b"], "labels": ["new"]})
    index.remove(id="7")
    index.undo()
    (query,) = vectors_of([99])
    expected = [[*map(str, range(40)), "a/../b"][i] for i in np.argsort(-vectors_of(range(41)) @ query)]
    index.export(tmp_path / "export")
    for each in (
        index,
        index.copy(tmp_path / "copy"),
        kr.Index.build(tmp_path / "again", tmp_path / "export/embeddings.npz"),
    ):
        assert [match.id for match in each.query(query, 41).matches] == expected
        assert (each.info()["fingerprint"], each.info()["missing"]) == ("none", 0)
    assert index.query(vectors[5], where={"store": "b"}).label == "1"
    with pytest.raises(kr.KSPDError, match="no model to embed"):
        index.query(picture(0, 0))
    with pytest.raises(kr.KSPDError, match="with their `ids`"):
        index.add(vectors)


def test_the_command_builds_from_an_array_s_file_and_searches_by_vector(kspd, tmp_path):
    np.savez(tmp_path / "mine.npz", np.asfortranarray(vectors_of(range(20))))
    np.save(tmp_path / "queries.npy", vectors_of([3, 9]))
    assert kspd("index", "build", tmp_path / "index", tmp_path / "mine.npz")[0] == 0
    answers = json.loads(kspd("index", "query", tmp_path / "index", tmp_path / "queries.npy", "--json")[1])
    assert [answer["matches"][0]["id"] for answer in answers] == ["3", "9"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"embeddings": np.ones((2, 4)), "labels": np.array(["a", None])}, "never unpickled"),
        ({"embeddings": np.ones((2, 4)), "ids": ["a", "a"]}, "repeats an id"),
        ({"embeddings": np.ones((2, 4)), "labels": ["a"]}, "one value for each"),
        ({"a": np.ones((2, 4)), "b": np.ones((2, 4))}, "name it `embeddings`"),
        ({"embeddings": np.array([[1, 0], [np.nan, 1]])}, "row 1"),
    ],
)
def test_wrong_vectors_are_refused(arrays, cause, tmp_path):
    np.savez(tmp_path / "mine.npz", **arrays)
    with pytest.raises(kr.KSPDError, match=cause):
        kr.Index.build(tmp_path / "index", tmp_path / "mine.npz")
    assert not (tmp_path / "index").exists()


def test_an_index_from_an_export_knows_the_original_files_and_keeps_its_corrections(model_folder, tmp_path):
    index = kr.Index.build(tmp_path / "index", photos := write_classes(tmp_path / "photos", 2, 4), model_folder)
    index.relabel(index.query(photos / "class0/0.jpg").matches[0].id, "Path")
    index.set_classes({"Path": {"ID": 1, "Split": "a"}})
    index.export(tmp_path / "export")
    again = kr.Index.build(tmp_path / "again", tmp_path / "export", model_folder)
    assert again.add(photos).added == 0 and state(again) == state(index)


def test_plain_arrays_calibrate_an_index_of_own_vectors(tmp_path):
    labels = np.arange(60.0) % 6
    index = kr.Index.build(tmp_path / "index", {"embeddings": around(labels.astype(int)), "labels": labels})
    summary = index.calibrate({"embeddings": around(labels.astype(int), seed=1), "labels": labels.astype(int)})
    assert (summary["calibrated_on"], summary["expected"]["images"]) == ("held-out images", 60)
