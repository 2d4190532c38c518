import io
import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._embedding import Runner
from kspd_retrieval._index.folder.presets import choose
from kspd_retrieval._index.folder.writing import locked
from kspd_retrieval._workflows.embed import embed
from tests.index.vectors import PRESETS, contents, number_of, vectors_of
from tests.photographs import picture, write_classes, write_picture


@pytest.fixture
def embedded(monkeypatch):
    """The names of the files that the model is given from now on."""
    names, original = [], Runner.run

    def run(runner, views, *arguments):
        names.extend(view.source.name for view in views if isinstance(view.source, Path))
        return original(runner, views, *arguments)

    monkeypatch.setattr(Runner, "run", run)
    return names


def everything(index):
    return {match.path: match for match in index.query(picture(0, 0), 1000).matches}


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


def test_adding_again_embeds_only_what_is_new_or_changed(shop, embedded):
    index, photos = kr.Index.open(shop / "index"), shop / "photos"
    before = everything(index)
    write_picture(photos / "class0/0.jpg", 2, 77)
    write_picture(photos / "class3/new.jpg", 3)
    (photos / "class3/damaged.jpg").write_text("no image")
    os.utime(photos / "class1/1.jpg", (0, 0))
    (photos / "class2/2.jpg").unlink()
    changes = index.add(photos, prune=True)
    assert sorted(embedded) == ["0.jpg", "damaged.jpg", "new.jpg"]
    assert (changes.added, changes.updated, changes.removed, len(index)) == (1, 1, 1, 9)
    assert "damaged.jpg" in changes.skipped[0]
    assert all(match.id == before[path].id for path, match in everything(index).items() if path in before)
    assert index.query(photos / "class3/new.jpg", 1).label == "class3"


def test_a_table_gives_ids_labels_and_columns_without_embedding(shop, embedded):
    index, table = kr.Index.open(shop / "index"), shop / "stock.csv"
    table.write_text('id;path;label;price\n007;photos\\class0\\0.jpg;it\'s "1.10";9,50\n')
    assert index.add(table, prune=True).updated == 1
    match = everything(index)[str(shop / "photos/class0/0.jpg")]
    assert (match.id, match.label, match.meta, embedded, len(index)) == (
        "007",
        'it\'s "1.10"',
        {"price": "9,50"},
        [],
        9,
    )
    (shop / "other.csv").write_text("id,path\n007,photos/class1/0.jpg\n")
    with pytest.raises(kr.KSPDError, match="already names"):
        index.add(shop / "other.csv")
    assert (index.remove(id="007"), index.remove(shop / "photos/class1"), index.remove(label="class2")) == (1, 3, 3)
    with pytest.raises(kr.KSPDError, match="nothing was removed"):
        index.remove(shop / "photos/class0", label="clas")
    assert len(index) == 2


def test_an_index_moved_with_its_photographs_finds_them(shop, embedded):
    moved = shop.rename(shop.with_name("moved"))
    index = kr.Index.open(moved / "index")
    assert set(everything(index)) == {str(path) for path in moved.glob("photos/*/*")}
    assert (index.add(moved / "photos", prune=True).added, len(index), embedded) == (0, 9, [])


def test_pruning_drops_what_has_gone_and_not_what_was_passed_over(shop):
    index = kr.Index.open(shop / "index")
    write_picture(shop / "photos/test/class0/new.jpg", 0, 77)  # Now the folder has a split, and the rest is in none.
    (shop / "photos/class1/0.jpg").unlink()
    changes = index.add(shop / "photos", prune=True, split="test")
    assert (changes.added, changes.removed) == (1, 1)
    assert (index.add(shop / "photos", prune=True).removed, len(index)) == (0, 9)


def test_photographs_that_were_moved_keep_their_ids_without_embedding(shop, embedded):
    index = kr.Index.open(shop / "index")
    before = everything(index)[str(shop / "photos/class0/0.jpg")]
    moved = (shop / "photos").rename(shop / "archive")
    (moved / "class0/0.jpg").rename(moved / "class1/misfiled.jpg")
    changes, after = index.add(moved), everything(index)
    assert (changes.added, changes.updated, embedded) == (0, 9, [])
    assert set(after) == {str(path) for path in moved.glob("*/*")}
    match = after[str(moved / "class1/misfiled.jpg")]
    assert (match.id, match.label) == (before.id, "class1")
    shutil.copy(moved / "class1/1.jpg", moved / "class1/copy.jpg")
    assert index.add(moved).added == 1


def test_only_an_empty_cell_takes_a_label_away(shop):
    index, table = kr.Index.open(shop / "index"), shop / "stock.csv"
    for text, label in (("path\nphotos/class0/0.jpg", "class0"), ("path,label\nphotos/class0/0.jpg,", None)):
        table.write_text(text)
        index.add(table)
        assert everything(index)[str(shop / "photos/class0/0.jpg")].label == label


def test_an_index_built_from_vectors_embeds_only_what_changed_since(shop, run, embedded):
    embed(run, shop / "photos", shop / "all.npz", None, "cpu")
    write_picture(shop / "photos/class0/1.jpg", 2, 77)
    index = kr.Index.build(shop / "second", shop / "all.npz", run)
    embedded.clear()
    assert (index.add(shop / "photos").updated, embedded) == (1, ["1.jpg"])


def test_an_index_can_be_built_through_a_link(shop, run):
    (shop / "disk").mkdir()
    (shop / "link").symlink_to(shop / "disk")
    assert len(kr.Index.build(shop / "link", shop / "photos", run)) == len(kr.Index.open(shop / "disk")) == 9


def test_a_missing_or_mistyped_label_gets_a_hint(shop, caplog):
    index = kr.Index.open(shop / "index")
    assert not index.query(picture(1, 0), label="clas1").matches
    index.add(write_picture(shop / "new/0.jpg", 4).parent)
    assert "Did you mean 'class1'" in caplog.text and "--label" in caplog.text


def test_rebuilding_keeps_the_ids(shop, model_folder, embedded):
    index, reader = kr.Index.open(shop / "index"), kr.Index.open(shop / "index")
    before = everything(reader)
    index.rebuild(preset="hnsw")
    assert (embedded, reader.info()["preset"]) == ([], "hnsw")
    index.rebuild(model_folder)
    after = everything(reader)
    assert {path: match.id for path, match in after.items()} == {path: match.id for path, match in before.items()}
    assert [match.score for match in after.values()] != [match.score for match in before.values()]
    assert len(list((shop / "index").glob("model-*"))) == len(list((shop / "index").glob("snapshot-*"))) == 1
    (shop / "photos/class0/0.jpg").unlink()
    with pytest.raises(kr.KSPDError, match=r"0\.jpg has gone"):
        index.rebuild(model_folder)


def test_an_interrupted_build_goes_on(tmp_path, model_folder, embedded, monkeypatch):
    photos, put = write_classes(tmp_path / "photos", 2, 20), kr._index.items.Update.put
    monkeypatch.setattr("kspd_retrieval._index.folder.building._IMAGES_IN_A_COMMIT", 8)
    monkeypatch.setattr("kspd_retrieval._embedding.runner._LARGEST_BATCH", 8)

    def interrupted(update, *chunk):
        if update.changes.added == 24:
            raise KeyboardInterrupt
        put(update, *chunk)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kr._index.items.Update, "put", interrupted)
        kr.Index.build(tmp_path / "index", photos, model_folder)
    assert not (tmp_path / "index").exists()
    embedded.clear()
    assert (len(kr.Index.build(tmp_path / "index", photos, model_folder)), len(embedded)) == (40, 16)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["index", "photos"]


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


@pytest.mark.parametrize("name", ["reciprocal", "qe", "patches", "keypoints", "sum", "mmd", "emd"])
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
    monkeypatch.setattr(locked.__wrapped__, "__defaults__", (0.1,))
    with locked(tmp_path / "index"), pytest.raises(kr.KSPDError, match="busy"):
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
    "pattern", ["catalogue.sqlite", "snapshot-*", "model-*/model.safetensors", "model-*/config.json"]
)
@pytest.mark.parametrize("harm", ["cut", "empty", "gone"])
def test_damage_is_named(pattern, harm, index, tmp_path):
    (file,) = (tmp_path / "index").glob(pattern)
    file.unlink() if harm == "gone" else os.truncate(file, file.stat().st_size // 2 if harm == "cut" else 0)
    with pytest.raises(kr.KSPDError, match=r"damaged|lacks|not an index|Cannot read|holds no model"):
        kr.Index.open(tmp_path / "index").query(picture(0, 0))
    if pattern == "snapshot-*":
        index.rebuild()
        assert contents(index) == set(range(300))


def test_a_newer_format_a_closed_index_and_a_wrong_k_are_refused(index, tmp_path):
    for k in (0, 2.5, 10**9):
        with pytest.raises(kr.KSPDError, match=r"^k "):
            index.search(vectors_of([0]), k)
    copy = shutil.copytree(tmp_path / "index", tmp_path / "newer")
    with closing(sqlite3.connect(copy / "catalogue.sqlite")) as connection, connection:
        connection.execute("UPDATE settings SET value = '3' WHERE key = 'format_version'")
    with pytest.raises(kr.KSPDError, match="Upgrade"):
        kr.Index.open(copy)
    index.close()
    with pytest.raises(kr.KSPDError, match="closed"):
        len(index)
