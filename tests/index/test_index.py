import io
import json
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._index.folder.faiss_index import choose
from kspd_retrieval._index.folder.snapshot import write_snapshot
from kspd_retrieval._index.folder.store import WRITE_LOCK, locked
from kspd_retrieval._sqlite import uri_of
from tests.index.vectors import PRESETS, contents, number_of, vectors_of
from tests.photographs import picture, write_picture


def test_every_form_of_query_finds_the_same_image(shop):
    file, index = shop / "photos/class1/2.jpg", kr.Index.open(shop / "index")
    canvas = Image.new("RGB", (300, 200))
    canvas.paste(Image.open(file), (100, 50))
    results = index.query_many([file, str(file), file.read_bytes(), io.BytesIO(file.read_bytes()), Image.open(file)], 3)
    for result in [*results, index.query(canvas, 3, box=(100, 50, 180, 122))]:
        assert (result.matches[0].path, result.matches[0].score) == (str(file), pytest.approx(1, abs=1e-4))
        assert result.label == "class1" and result.confidence > 0.9
    with pytest.raises(kr.KSPDError, match="holds none"):
        index.query(file, box=(500, 500, 600, 600))


def test_an_index_can_be_built_through_a_link(shop, run):
    (shop / "disk").mkdir()
    (shop / "link").symlink_to(shop / "disk")
    assert len(kr.Index.build(shop / "link", shop / "photos", run)) == len(kr.Index.open(shop / "disk")) == 9


def test_a_missing_or_mistyped_label_gets_a_hint(shop, caplog):
    index = kr.Index.open(shop / "index")
    assert not index.query(picture(1, 0), label="clas1").matches
    index.add(write_picture(shop / "new/0.jpg", 4).parent)
    assert "Did you mean 'class1'" in caplog.text and "--label" in caplog.text


def test_a_rebuild_leaves_one_model_and_one_snapshot(shop, model_folder):
    kr.Index.open(shop / "index").rebuild(model_folder, preset="hnsw")
    names = sorted(path.name.partition("-")[0] for path in (shop / "index").iterdir() if path.is_dir())
    assert names == ["model", "snapshot"]


@pytest.mark.parametrize("count", [1, 5])
def test_a_few_unlabelled_photographs_need_no_training(count, pretrained, tmp_path):
    for number in range(count):
        write_picture(tmp_path / f"photos/{number}.jpg", number)
    index = kr.Index.build(tmp_path / "index", tmp_path / "photos")
    result = index.query(picture(count - 1, seed=9))
    assert (number_of(result.matches[0]), len(result.matches), result.label) == (count - 1, count, None)
    assert index.query(tmp_path / "photos/0.jpg").matches[0].score == pytest.approx(1, abs=1e-3)
    if count > 1:
        assert np.ptp([match.score for match in result.matches[1:]]) > 0.02


@pytest.mark.parametrize("name", ["reciprocal", "qe", "patches", "sum", "mmd", "emd"])
def test_a_reranker_keeps_the_cosine_and_the_rank_of_a_file_that_has_gone(name, shop, caplog):
    index, query = kr.Index.open(shop / "index"), picture(1, 5)
    first = index.query(query, 9).matches
    Path(first[1].path).unlink()
    second = index.query(query, 9, rerank=name).matches
    assert {match.id: match.score for match in second} == {match.id: match.score for match in first}
    scores = [match.rerank_score for match in second if match.rerank_score is not None]
    assert scores == sorted(scores, reverse=True)
    assert max(abs(match.rerank_score - match.score) for match in second if match.rerank_score is not None) > 1e-3
    if name not in ("reciprocal", "qe"):
        assert (second[1], len(scores)) == (first[1], 8)
        assert "keeps its rank" in caplog.text


def test_auto_changes_the_preset_where_the_manual_says():
    counts = [1, 100_000, 100_001, 5_000_000, 5_000_001]
    assert [choose("auto", count) for count in counts] == ["exact", "exact", "ivf-sq", "ivf-sq", "ivf-pq"]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_a_large_snapshot_is_mapped_and_reaches_its_recall(preset, write, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._index.folder.snapshot._MAPPED_FROM", 0)
    index = kr.Index.build(tmp_path / "index", write(tmp_path / "v.npz", range(3000)), model_folder, preset=preset)
    queries = vectors_of(range(5000, 5100))
    truth = np.argsort(-queries @ vectors_of(range(3000)).T)[:, :10]
    found = [[number_of(match) for match in result.matches] for result in index.search(queries)]
    assert np.mean([np.isin(*pair) for pair in zip(truth, found, strict=True)]) >= 0.95
    assert index.info()["recall"] >= 0.95


def test_many_threads_query_while_another_handle_writes(index, write, tmp_path):
    def ask(number):
        return number_of(index.query(vectors_of([number])[0], 1).matches[0])

    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(ask, range(300))
        writer = kr.Index.open(tmp_path / "index")
        writer.add(write(tmp_path / "more.npz", range(300, 320)))
        writer.rebuild(preset="half")
        assert list(answers) == list(range(300))
    assert ask(310) == 310


def test_a_second_writer_is_told_that_the_index_is_busy(index, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._index.folder.store.PATIENCE", 0.1)
    with locked(tmp_path / "index" / WRITE_LOCK, 0), pytest.raises(kr.KSPDError, match="busy"):
        index.remove(label="label0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fingerprint": "0" * 32}, "another model"),
        ({"embeddings": np.ones((2, 8))}, r"\(2, 16\)"),
        ({"embeddings": np.array([[1.0] * 16, [np.nan] * 16])}, "finite"),
        ({"paths": np.array([{}, {}])}, "damaged"),
        ({"format_version": 3}, "Upgrade"),
    ],
)
def test_wrong_vectors_change_nothing(changes, message, index, write, tmp_path):
    with pytest.raises(kr.KSPDError, match=message):
        index.add(write(tmp_path / "wrong.npz", [400, 401], **changes))
    assert contents(index) == set(range(300))


def test_too_few_images_for_a_preset_leave_nothing_behind(write, model_folder, tmp_path):
    with pytest.raises(kr.KSPDError, match="needs 256 images"):
        kr.Index.build(tmp_path / "index", write(tmp_path / "few.npz", range(9)), model_folder, preset="ivf-pq")
    assert [path.name for path in tmp_path.iterdir()] == ["few.npz"]


@pytest.mark.parametrize(
    "pattern",
    [
        "catalogue.sqlite",
        "snapshot-*/index.faiss",
        "snapshot-*/entries.npy",
        "model-*/model.safetensors",
        "model-*/config.json",
    ],
)
@pytest.mark.parametrize("harm", ["cut", "empty", "gone"])
def test_damage_is_named(pattern, harm, index, tmp_path):
    (file,) = (tmp_path / "index").glob(pattern)
    file.unlink() if harm == "gone" else os.truncate(file, file.stat().st_size // 2 if harm == "cut" else 0)
    with pytest.raises(kr.KSPDError, match=r"damaged|lacks|not an index|Cannot read|holds no model"):
        kr.Index.open(tmp_path / "index").query(picture(0, 0))
    if pattern.startswith("snapshot"):
        index.rebuild()
        assert contents(index) == set(range(300))


def test_a_locked_database_is_called_busy_and_not_damaged(index, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._sqlite._SECONDS_TO_WAIT", 0.05)
    with closing(sqlite3.connect(tmp_path / "index/catalogue.sqlite", isolation_level=None)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        with pytest.raises(kr.KSPDError, match="is busy"):
            len(index)


def test_a_database_that_cannot_be_opened_is_not_called_damaged(index, tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(kr.KSPDError) as refusal:
            len(index)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert str(refusal.value).startswith("Cannot open the index")


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        (PureWindowsPath(r"\\nas\photos\index\c.sqlite"), "file:////nas/photos/index/c.sqlite"),
        (PureWindowsPath(r"C:\my index\c.sqlite"), "file:///C:/my%20index/c.sqlite"),
        (PurePosixPath("/50%?#/c.sqlite"), "file:///50%25%3F%23/c.sqlite"),
    ],
)
def test_a_database_s_uri_names_no_host(path, uri):
    assert uri_of(path) == uri


def test_info_counts_the_photographs_that_have_gone(shop, kspd, caplog):
    shutil.rmtree(shop / "photos/class0")
    _, out, _ = kspd("index", "info", shop / "index", "--json")
    assert json.loads(out)["missing"] == 3
    assert "3 of the 9 images are missing" in caplog.text


def test_a_second_build_does_not_advise_deleting_the_first(shop, run):
    with pytest.raises(kr.KSPDError, match="kspd index rebuild --model") as refusal:
        kr.Index.build(shop / "index", shop / "photos", run)
    assert "delete" not in str(refusal.value)


@pytest.mark.slow
def test_a_large_index_leaves_its_upkeep_to_another_process(index, tmp_path, write, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kspd_retrieval._index.upkeep.catch_up", lambda *_: None)
        index.add(write(tmp_path / "more.npz", range(300, 2400)))
    (old_snapshot,) = tmp_path.glob("index/snapshot-*")
    index.remove("/photos/0.jpg")
    assert old_snapshot.exists()

    index.remove("/photos/1.jpg")
    index.close()
    assert not old_snapshot.exists()
    assert contents(kr.Index.open(tmp_path / "index")) == set(range(2, 2400))


def test_changes_that_are_made_while_a_snapshot_is_written_are_kept(index, tmp_path, write, monkeypatch):
    def change_first(*arguments):
        other = kr.Index.open(tmp_path / "index")
        other.remove("/photos/1.jpg")
        other.add(write(tmp_path / "more.npz", [2, 300], labels=["relabelled", "new"]))
        return write_snapshot(*arguments)

    index.remove("/photos/0.jpg")
    monkeypatch.setattr("kspd_retrieval._index.folder.store.write_snapshot", change_first)
    index._store.optimize()
    assert contents(index) == set(range(2, 301))
    assert index.search(vectors_of([2]))[0].matches[0].label == "relabelled"


def test_a_newer_format_a_closed_index_and_a_wrong_k_are_refused(index, tmp_path):
    for k in (0, 2.5, 10**9):
        with pytest.raises(kr.KSPDError, match=r"^k "):
            index.search(vectors_of([0]), k)
    copy = shutil.copytree(tmp_path / "index", tmp_path / "newer")
    with closing(sqlite3.connect(copy / "catalogue.sqlite")) as connection, connection:
        connection.execute("UPDATE settings SET value = '4' WHERE key = 'format_version'")
    with pytest.raises(kr.KSPDError, match="Upgrade"):
        kr.Index.open(copy)
    index.close()
    with pytest.raises(kr.KSPDError, match="closed"):
        len(index)
