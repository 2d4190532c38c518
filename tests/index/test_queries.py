"""Filters, boxes and single images, and the files that make a large index quick."""

import io
import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._index.items import Update
from kspd_retrieval._workflows.embed import embed
from tests.index.vectors import PRESETS, number_of, vectors_of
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


def test_adding_a_file_that_the_index_has_corrects_its_label(shop):
    index, file = kr.Index.open(shop / "index"), shop / "photos/class0/0.jpg"
    id = index.add_image(file.read_bytes(), "fixed")
    match = index.query(file).matches[0]
    assert (len(index), match.id, match.path, match.label) == (9, id, str(file), "fixed")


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


@pytest.mark.parametrize("preset", ["exact", "ivf-sq"])
def test_a_mirror_gives_what_the_catalogue_gives(preset, write, model_folder, tmp_path, monkeypatch):
    file, results = write(tmp_path / "v.npz", range(500)), []
    for mirrored_from in (10**6, 0):
        monkeypatch.setattr("kspd_retrieval._index.folder.snapshot._MIRRORED_FROM", mirrored_from)
        index = kr.Index.build(tmp_path / str(mirrored_from), file, model_folder, preset=preset)
        index.search(vectors_of([0]))
        index.add(write(tmp_path / "more.npz", range(490, 510), labels=["é"] * 20))
        index.remove(label="label3")
        found = index.search(vectors_of(range(480, 520)), 5)
        results.append([(m.id, m.path, m.label, pytest.approx(m.score, abs=1e-5)) for r in found for m in r.matches])
    assert results[0] == results[1]

    (entries,) = tmp_path.glob("0/rows-*/entries")
    index.close()
    entries.write_bytes(entries.read_bytes().replace(b"label1", b"label2"))
    with pytest.raises(kr.KSPDError, match="damaged"):
        kr.Index.open(tmp_path / "0")
    kr.Index(tmp_path / "0").rebuild()
    assert len(list(tmp_path.glob("0/rows-*"))) == 1 and len(kr.Index.open(tmp_path / "0")) > 400


def test_many_identical_vectors_do_not_trap_a_graph(write, model_folder, tmp_path):
    file = write(tmp_path / "v.npz", range(2000), embeddings=vectors_of([0] * 1500 + list(range(1500, 2000))))
    index = kr.Index.build(tmp_path / "index", file, model_folder, preset="hnsw")
    assert [number_of(r.matches[0]) for r in index.search(vectors_of(range(1500, 2000)), 1)] == list(range(1500, 2000))
    index.remove("/photos/0.jpg")
    assert [match.score for match in index.query(vectors_of([0])[0], 20).matches] == pytest.approx([1] * 20)


def test_paths_that_end_alike_do_not_make_a_build_quadratic(write, model_folder, tmp_path, monkeypatch):
    lookups, find = [], Update._find
    monkeypatch.setattr(Update, "_find", lambda *arguments: lookups.append(1) or find(*arguments))
    file = write(tmp_path / "v.npz", range(200), paths=[f"/shop/{n}/images/large/front.jpg" for n in range(200)])
    assert len(kr.Index.build(tmp_path / "index", file, model_folder)) == 200
    assert len(lookups) < 5 * 200


def test_an_index_built_from_vectors_knows_a_moved_photograph(shop, run):
    embed(run, shop / "photos", shop / "all.npz", None, "cpu")
    index = kr.Index.build(shop / "second", shop / "all.npz", run)
    changes = index.add((shop / "photos").rename(shop / "archive"))
    assert (changes.added, changes.updated, len(index)) == (0, 9, 9)


def test_an_accent_matches_however_it_is_spelled(shop):
    write_picture(shop / unicodedata.normalize("NFD", "café/é.jpg"), 4)
    (shop / "table.csv").write_text("path,label\ncafé/é.jpg,new\n", encoding="utf-8")
    index = kr.Index.open(shop / "index")
    assert (index.add(shop / "table.csv").added, index.remove(shop / "café/é.jpg")) == (1, 1)


def test_a_reader_that_cannot_lock_reads_again_after_a_write(index, write, tmp_path, monkeypatch):
    """It is told that the folder is read-only, and another process writes while it reads."""
    folder, seen = tmp_path / "index", []
    drop = f"import kspd_retrieval as kr; kr.Index.open({str(folder)!r}).remove(label='label0')"
    monkeypatch.setattr(os, "access", lambda *_: False)

    def work(catalogue):
        if not seen:
            subprocess.run([sys.executable, "-c", drop], check=True)
        seen.append(catalogue.settings.count)
        return len(catalogue.rows())

    assert (index._store.read(work), seen) == (257, [300, 257])


def test_info_names_a_truncated_model(index, tmp_path):
    (weights,) = shutil.copytree(tmp_path / "index", tmp_path / "copy").glob("model-*/model.safetensors")
    os.truncate(weights, 1000)
    with pytest.raises(kr.KSPDError, match=r"damaged|Cannot read"):
        kr.Index.open(tmp_path / "copy").info()
