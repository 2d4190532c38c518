"""Filters, boxes and single images, and the files that make a large index quick."""

import io
import json
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.ImageFile import ImageFile

import kspd_retrieval as kr
from tests.index.vectors import PRESETS, around, number_of, vectors_of
from tests.photographs import picture, write_picture


@pytest.mark.parametrize("preset", PRESETS)
def test_a_filter_is_exact_under_every_preset(preset, write, model_folder, tmp_path):
    meta = [json.dumps({"store": f"s{n % 50}", 'it\'s "odd".$': "café" if n % 2 else ""}) for n in range(1000)]
    file = write(tmp_path / "v.npz", range(1000), meta=meta)
    index, queries = (
        kr.Index.build(tmp_path / "index", file, model_folder, preset=preset),
        vectors_of(range(5000, 5020)),
    )
    where = {"store": ["s3", "s4", "s5"], 'it\'s "odd".$': unicodedata.normalize("NFD", "café")}
    passing = np.array([n for n in range(1000) if n % 50 in (3, 5) and n % 7 in (1, 2)])
    results = index.search(queries, 5, where=where, label=["label1", "label2"])
    expected = passing[np.argsort(-queries @ vectors_of(passing).T)[:, :5]]
    assert [[number_of(match) for match in result.matches] for result in results] == expected.tolist()
    assert {candidate.label for result in results for candidate in result.candidates} == {"label1", "label2"}

    index.remove(f"/photos/{expected[0, 0]}.jpg")
    assert number_of(index.query(queries[0], where=where, label=["label1", "label2"]).matches[0]) == expected[0, 1]


def test_a_mistyped_filter_gets_a_hint(shop, caplog):
    index = kr.Index.open(shop / "index")
    index.add_image(picture(0, 9), "class0", meta={"store": "north", "shelf": 3})
    assert len(index.query(picture(0, 0), where={"shelf": 3}).matches) == 1
    assert index.query(picture(0, 0), where={"store": "nort"}) == kr.Result([], None, 0.0, 0.0, False, [])
    assert "Did you mean 'north'" in caplog.text
    for where, message in (({"stor": "north"}, "Did you mean 'store'"), ("store=north", "where takes")):
        with pytest.raises(kr.KSPDError, match=message):
            index.query(picture(0, 0), where=where)


def test_each_box_has_its_own_answer(shop):
    canvas = Image.new("RGB", (200, 80))
    for number, left in ((2, 0), (0, 100)):
        canvas.paste(Image.open(shop / f"photos/class{number}/0.jpg"), (left, 0))
    results = kr.Index.open(shop / "index").query_boxes(canvas, [(0, 0, 80, 72), (100, 0, 180, 72)], 1)
    assert [result.label for result in results] == ["class2", "class0"]


def test_a_query_leaves_itself_out_by_its_path_or_its_embedding(shop):
    shop = shop.rename(shop.with_name("moved"))
    index, file = kr.Index.open(shop / "index"), shop / "photos/class1/2.jpg"
    cropped = index.query(file.read_bytes(), 99, box=(0, 0, 40, 40), exclude_self=True)
    for result in [cropped, *index.query_many([file, file.read_bytes()], 99, exclude_self=True)]:
        assert len(result.matches) == 8 and str(file) not in {match.path for match in result.matches}
    assert len(index.query(picture(1, 77), 99, exclude_self=True).matches) == 9


def test_the_index_keeps_a_copy_of_a_single_image_for_as_long_as_it_needs_it(shop):
    index, file = kr.Index.open(shop / "index"), write_picture(shop / "new.jpg", 5)
    content = file.read_bytes()
    ids = [index.add_image(image, "new") for image in (file, content, io.BytesIO(content))]
    assert len(set(ids)) == 1 and index.add_image(content, "renamed") == ids[0]
    file.unlink()
    index.add_image(picture(6, 0), "sku", id="../7")
    index.add_image(picture(7, 0), "sku", id="../7", meta={"store": "north"})
    assert (len(index), len(list(shop.glob("index/added-images/*")))) == (11, 2)

    index = kr.Index.open(folder := (shop / "index").rename(shop / "photos/elsewhere"))
    with pytest.raises(kr.KSPDError, match="nothing was removed"):
        index.remove(id="none")
    first, second = (result.matches[0] for result in index.query_many([content, picture(7, 0)]))
    assert (first.label, Path(first.path).read_bytes()) == ("renamed", content)
    assert (second.id, second.meta, second.score) == ("../7", {"store": "north"}, pytest.approx(1, abs=1e-4))
    assert index.add(shop / "photos", prune=True).added == 0
    index.remove(id="../7")
    assert list(folder.glob("added-images/*")) == [Path(first.path)]


def test_the_boxes_of_one_photograph_are_decoded_together(model_folder, tmp_path, monkeypatch):
    for number in range(2):
        write_picture(tmp_path / f"shelf{number}.jpg", number)
    rows = [f"shelf{n % 2}.jpg,{n // 2},0,{n // 2 + 20},40" for n in range(80)]
    (tmp_path / "boxes.csv").write_text("\n".join(["path,xmin,ymin,xmax,ymax", *rows]))
    decoded, prepare = [], ImageFile.load_prepare  # Pillow calls it before each decoding, and not for a header.
    monkeypatch.setattr(ImageFile, "load_prepare", lambda image: decoded.append(1) or prepare(image))
    monkeypatch.setattr("kspd_retrieval._embedding.runner._LARGEST_BATCH", 8)
    assert len(kr.Index.build(tmp_path / "index", tmp_path / "boxes.csv", model_folder)) == 80
    assert len(decoded) == 2


def test_a_copy_of_a_stored_file_is_not_held_out(shop, caplog):
    kr.Index.open(shop / "index").calibrate(shutil.copytree(shop / "photos", shop / "copy"))
    assert "Left out 9 images that are in the index" in caplog.text


def test_a_single_image_that_is_refused_leaves_nothing(shop):
    index = kr.Index.open(shop / "index")
    taken = index.query(picture(0, 0)).matches[0].id
    for image, id, message in ((b"no image", None, "Cannot read"), (picture(0, 5), taken, "already names")):
        with pytest.raises(kr.KSPDError, match=message):
            index.add_image(image, "new", id)
    assert (len(index), list(shop.glob("index/added-images/*"))) == (9, [])


@pytest.fixture(params=["exact", "hnsw", "ivf-sq", "IVF32_HNSW8,Flat", "PCA16,IVF32,Flat"])
def crowded(request, write_classes, model_folder, tmp_path, monkeypatch):
    """An index that is searched as a large one is, its vectors, and their classes. Class 0 is large."""
    monkeypatch.setattr("kspd_retrieval._index.folder.searcher.EXACT_UP_TO", 0)
    classes = np.array([0] * 600 + [*range(1, 71)] * 20)
    file = write_classes(tmp_path / "v.npz", classes)
    return kr.Index.build(tmp_path / "index", file, model_folder, preset=request.param), around(classes), classes


def share_found(results, expected):
    found = [[number_of(match) for match in result.matches] for result in results]
    return np.mean([np.isin(*pair) for pair in zip(expected, found, strict=True)])


@pytest.mark.slow
def test_a_large_index_finds_the_neighbours_under_a_filter_beside_a_large_class_and_after_its_removal(crowded):
    index, vectors, classes = crowded
    queries = around([0] * 50, seed=1)
    order = np.argsort(-queries @ vectors.T)

    odd_labels = [f"class{n}" for n in range(1, 71, 2)]
    nearest_odd = [row[classes[row] % 2 == 1][:10] for row in order]
    assert share_found(index.search(queries, label=odd_labels), nearest_odd) > 0.9

    # These lie far from the query, where an approximate search misses more than it was tuned to.
    best_of_labels = [row[np.sort(np.unique(classes[row], return_index=True)[1])][:10] for row in order]
    assert share_found(index.search(queries, one_per_label=True), best_of_labels) > 0.8

    index.remove(label="class0")
    nearest_left = [row[classes[row] > 0][:10] for row in order]
    assert share_found(index.search(queries), nearest_left) > 0.8


def test_a_filter_does_not_make_another_class_likelier(write_classes, model_folder, tmp_path):
    index = kr.Index.build(tmp_path / "index", write_classes(tmp_path / "v.npz", [*range(4)] * 20), model_folder)
    of_other_classes = around([1, 2, 3] * 10, seed=1, noise=0.3)
    assert max(result.probability for result in index.search(of_other_classes, label="class0")) < 0.05


def test_many_identical_vectors_do_not_trap_a_graph(write, model_folder, tmp_path):
    file = write(tmp_path / "v.npz", range(2000), embeddings=vectors_of([0] * 1500 + list(range(1500, 2000))))
    index = kr.Index.build(tmp_path / "index", file, model_folder, preset="hnsw")
    assert [number_of(r.matches[0]) for r in index.search(vectors_of(range(1500, 2000)), 1)] == list(range(1500, 2000))
    index.remove("/photos/0.jpg")
    assert [match.score for match in index.query(vectors_of([0])[0], 20).matches] == pytest.approx([1] * 20)


def test_info_names_a_truncated_model(index, tmp_path):
    (weights,) = shutil.copytree(tmp_path / "index", tmp_path / "copy").glob("model-*/model.safetensors")
    os.truncate(weights, 1000)
    with pytest.raises(kr.KSPDError, match=r"damaged|Cannot read"):
        kr.Index.open(tmp_path / "copy").info()
